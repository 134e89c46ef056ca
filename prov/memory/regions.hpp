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
};

class RegionTable {
public:
    // With no key, it draws one that cannot be guessed. Throws if the key is in use.
    std::uint64_t add(const Region& region, std::optional<std::uint64_t> key);
    void remove(std::uint64_t key);

    // Adds the memory of `range` to `buffers`, if its key exists, covers it and grants all of `access`.
    [[nodiscard]] bool resolve(const RemoteRange& range, std::uint64_t access, Buffers& buffers) const {
        const Region* region = find(range.key);
        if (!region) return false;
        const std::uint64_t offset = range.address - region->first_address;
        if ((region->access & access) != access || !fits_within(offset, range.length, region->memory.size()))
            return false;
        buffers.add(region->memory.data() + offset, range.length, region->owner);
        if (region->owner && region->owner->accelerator) [[unlikely]]
            buffers.find_accelerator();
        return true;
    }

    // Observers are rare, so most writes need no second look-up.
    void observe(std::uint64_t key, WriteObserver& observer);
    bool any_observed() const { return any_observed_; }
    WriteObserver* observer_of(std::uint64_t key) const {
        const Region* region = find(key);
        return region ? region->observer : nullptr;
    }

private:
    using Regions = std::unordered_map<std::uint64_t, Region>;

    const Region* find(std::uint64_t key) const {
        return last_found_ && last_found_->first == key ? &last_found_->second : look_up(key);
    }
    [[gnu::noinline]] const Region* look_up(std::uint64_t key) const;

    Regions regions_;
    mutable const Regions::value_type* last_found_ = nullptr;
    bool any_observed_ = false;
};

}  // namespace srd
