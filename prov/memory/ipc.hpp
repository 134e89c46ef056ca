// Copies from the accelerator memory of any process on this host, by IPC handles. No call waits for the
// accelerator: what takes time is started, and then asked about.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "base/bytes.hpp"

namespace srd {

// Any thread may call it. What it makes must not outlive it.
class Ipc {
public:
    // A whole allocation.
    struct Handle {
        std::uint64_t id;    // no other of its process ever has the same
        std::uint64_t base;  // in that process
        std::uint64_t size;
        std::array<std::byte, 64> opaque;
    };

    // Another process's allocation, mapped into ours. It stays allocated until this is gone.
    class Import {
    public:
        virtual ~Import() = default;
        // Nothing while it is being opened, and empty if that has failed.
        virtual std::optional<Bytes> memory() const = 0;
    };

    // Its destructor waits for it.
    class Copy {
    public:
        virtual ~Copy() = default;
        // Nothing while it is under way.
        virtual std::optional<bool> succeeded() = 0;
    };

    // Nothing unless one allocation holds all of `memory`, and is of a kind that can be shared.
    virtual std::optional<Handle> export_allocation(Bytes memory) = 0;
    // These throw if they cannot begin.
    virtual std::unique_ptr<Import> import(const Handle& handle) = 0;
    virtual std::unique_ptr<Copy> start_copy(std::byte* to, Bytes from) = 0;

protected:
    ~Ipc() = default;
};

}  // namespace srd
