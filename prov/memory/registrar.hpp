// One way of making memory known to a device. A device picks one when it opens, by its abilities.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>

#include "base/bytes.hpp"

namespace srd {

// What the device may do to the memory, beyond reading it for us.
struct Rights {
    bool local_write = false;
    bool remote_read = false;
    bool remote_write = false;

    auto operator<=>(const Rights&) const = default;
};

// It ends when the last pointer to it goes.
struct Registration {
    MutableBytes memory;  // at least what was asked for
    std::uint32_t local_key = 0;
    std::uint32_t remote_key = 0;
    // The device knows the memory by addresses that are higher by this, modulo 2^64.
    std::uint64_t displacement = 0;
    bool remote_read = false;  // by `remote_key`

    bool covers(Bytes part) const {
        const auto offset =
            reinterpret_cast<std::uintptr_t>(part.data()) - reinterpret_cast<std::uintptr_t>(memory.data());
        return fits_within(offset, part.size(), memory.size());
    }
    std::uint64_t device_address(const std::byte* byte) const {
        return reinterpret_cast<std::uintptr_t>(byte) + displacement;
    }
};

using SharedRegistration = std::shared_ptr<const Registration>;

// Memory that another driver exports. It is still named by its virtual addresses.
struct DmaBuffer {
    int descriptor;
    std::uint64_t offset;  // of the first byte
};

class Registrar {
public:
    virtual ~Registrar() = default;

    virtual const char* name() const = 0;
    // Whether a registration keeps the pages that were mapped when it was made.
    virtual bool pins() const = 0;

    // Throws if the device refuses, with the limit and the remedy. `memory` is not empty.
    virtual SharedRegistration register_memory(MutableBytes memory, Rights rights) = 0;
    // Null if the device or the kernel cannot.
    virtual SharedRegistration register_dma_buffer(MutableBytes /*memory*/, DmaBuffer /*buffer*/,
                                                   Rights /*rights*/) {
        return nullptr;
    }
    // Asks that the registration really end with its last pointer, and is not given out again.
    virtual void retire(const Registration& /*registration*/) {}
};

}  // namespace srd
