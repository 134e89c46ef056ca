// Registered memory, and the check that guards every remote access to it.
#pragma once

#include <atomic>
#include <cstdint>
#include <forward_list>
#include <mutex>
#include <optional>

#include "base/deferred.hpp"
#include "base/job_key.hpp"
#include "memory/buffers.hpp"
#include "memory/mapping_check.hpp"

namespace srd {

class MappedHeap;

// What a peer names.
struct RemoteRange {
    std::uint64_t address;
    std::uint64_t length;
    std::uint64_t key;
};

// A key that the network device knows too. Its low half is the device's own, which may soon be another
// region's. Above that is the registration's displacement, which tells them apart.
struct DeviceKey {
    static constexpr std::uint64_t displacement_step = 1ULL << 34;
    static constexpr std::uint64_t mark = 1ULL << 63, accelerator_mark = 1ULL << 62;

    static std::uint64_t wrap(std::uint32_t own, std::uint64_t displacement = 0,
                              bool in_accelerator = false) {
        return mark | (in_accelerator ? accelerator_mark : 0) | displacement >> 2 | own;
    }
    static std::optional<DeviceKey> unwrap(std::uint64_t key) {
        if (!(key & mark)) return std::nullopt;
        return DeviceKey{static_cast<std::uint32_t>(key), (key >> 32) * displacement_step};
    }
    static bool names_accelerator(std::uint64_t key) { return (key & mark) && (key & accelerator_mark); }

    std::uint32_t own;
    std::uint64_t displacement;
};

class WriteObserver {
public:
    // Any worker may call it, with its own `deferred`.
    virtual void on_remote_write(Deferred& deferred) = 0;

protected:
    ~WriteObserver() = default;
};

struct Region {
    MutableBytes memory;
    std::uint64_t first_address = 0;  // what peers call its first byte
    std::uint64_t access = 0;         // FI_REMOTE_READ and FI_REMOTE_WRITE
    const MemoryOwner* owner = nullptr;
    WriteObserver* observer = nullptr;
    MappingCheck* mapping = nullptr;   // null if the memory is known to bear what `access` grants
    const MappedHeap* heap = nullptr;  // if peers on this host may map it
    const JobKey* job_key = nullptr;   // if only endpoints that have this one serve it

    // Nothing unless it covers the range and grants all of `wanted`.
    std::optional<Slice> resolve(const RemoteRange& range, std::uint64_t wanted) const {
        const std::uint64_t offset = range.address - first_address;
        if ((access & wanted) != wanted || !fits_within(offset, range.length, memory.size()))
            return std::nullopt;
        // As a number, since a region may start at null.
        const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(memory.data()) + offset;
        return Slice{reinterpret_cast<std::byte*>(start), range.length, owner};
    }
};

// Workers read it with no lock and write nothing to it, while other threads add and remove regions.
class RegionTable {
    struct Keyed {
        std::uint64_t key;
        Region region;
    };
    // By open addressing, and at most half used.
    using Cells = std::vector<std::atomic<Keyed*>>;

public:
    // What a worker may still be reading. Keep it until each has let go of its lock once.
    struct Removed {
        std::unique_ptr<Keyed> region;
        std::forward_list<Cells> tables;
    };

    RegionTable();
    ~RegionTable();

    // With no key, it draws one that cannot be guessed. Throws if the key is in use.
    std::uint64_t add(const Region& region, std::optional<std::uint64_t> key);
    Removed remove(std::uint64_t key);
    // No worker may be reading meanwhile.
    void observe(std::uint64_t key, WriteObserver& observer);
    // Observers are rare, so most writes need no second look-up.
    bool any_observed() const { return any_observed_; }

    // Null if there is none. It stays valid for as long as removals() is what it was *before* this call.
    const Region* find(std::uint64_t key) const;
    std::uint64_t removals() const { return removals_.load(std::memory_order_acquire); }

    // Whether any domain of this process has all of `memory` in a region of host memory. It walks them all.
    static bool any_has_host_memory(Bytes memory);

private:
    bool has_host_memory(Bytes memory);
    static std::pair<std::size_t, Keyed*> search(const Cells& cells, std::uint64_t key);
    void rebuild();

    static Keyed vacated;

    alignas(cache_line) std::atomic<Cells*> cells_;
    std::atomic<std::uint64_t> removals_ = 0;
    bool any_observed_ = false;

    alignas(cache_line) std::mutex mutex_;  // of writers
    std::forward_list<Cells> tables_;       // the current one, and then those that it replaced
    std::size_t regions_ = 0;
    pid_t process_;
    std::size_t used_cells_ = 0;  // vacated ones too
};

}  // namespace srd
