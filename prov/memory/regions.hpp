// Registered memory, and the check that guards every remote access to it.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "memory/buffers.hpp"

namespace srd {

// What a peer names.
struct RemoteRange {
    std::uint64_t address;
    std::uint64_t length;
    std::uint64_t key;
};

// A key that the network device knows too. Its low half is the device's own.
struct DeviceKey {
    static constexpr std::uint64_t mark = 0x4efaULL << 48;

    static std::uint64_t wrap(std::uint32_t device_key) { return mark | device_key; }
    static std::optional<std::uint32_t> unwrap(std::uint64_t key) {
        const auto low = static_cast<std::uint32_t>(key);
        return wrap(low) == key ? std::optional(low) : std::nullopt;
    }
};

class WriteObserver {
public:
    virtual void on_remote_write() = 0;

protected:
    ~WriteObserver() = default;
};

struct Region {
    MutableBytes memory;
    std::uint64_t first_address = 0;  // what peers call its first byte
    std::uint64_t access = 0;         // FI_REMOTE_READ and FI_REMOTE_WRITE
    const MemoryOwner* owner = nullptr;
    WriteObserver* observer = nullptr;

    // Nothing unless it covers the range and grants all of `wanted`.
    std::optional<Slice> resolve(const RemoteRange& range, std::uint64_t wanted) const {
        const std::uint64_t offset = range.address - first_address;
        if ((access & wanted) != wanted || !fits_within(offset, range.length, memory.size()))
            return std::nullopt;
        return Slice{memory.data() + offset, range.length, owner};
    }
};

class RegionTable {
public:
    // With no key, it draws one that cannot be guessed. Throws if the key is in use.
    std::uint64_t add(const Region& region, std::optional<std::uint64_t> key);
    void remove(std::uint64_t key);

    // Observers are rare, so most writes need no second look-up.
    void observe(std::uint64_t key, WriteObserver& observer);
    bool any_observed() const { return any_observed_; }

    // Null if there is none. It stays valid for as long as removals() is the same.
    const Region* find(std::uint64_t key) const;
    std::uint64_t removals() const { return removals_; }

private:
    std::unordered_map<std::uint64_t, Region> regions_;
    std::uint64_t removals_ = 0;
    bool any_observed_ = false;
};

}  // namespace srd
