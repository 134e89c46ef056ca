// The memory and the peers that a queue pair may reach.
#pragma once

#include <unordered_map>

#include "abi.hpp"
#include "freed_memory.hpp"
#include "host/config.hpp"
#include "pinning.hpp"

namespace efasim {

std::ostream& operator<<(std::ostream& stream, const Buffer& buffer);

struct EmulatedMr {
    EmulatedMr(PinnedMemory pinned, std::uint64_t address, unsigned access)
        : memory(std::move(pinned)),
          address(address),
          access(access),
          start(address_of(memory.bytes().data())) {}

    PinnedMemory memory;
    std::uint64_t address;  // by which requests name its first byte
    unsigned access;
    RegionStart start;
};

class EmulatedPd {
public:
    std::unordered_map<std::uint32_t, EmulatedMr> regions;  // by key

    // Nothing unless the key is ours, covers the buffer and grants `access`.
    std::optional<MutableBytes> locate(const Buffer& buffer, unsigned access) const;
    // Why the device could not use one of these.
    std::string fault_in(std::span<const Buffer> buffers, unsigned access) const;
    // The device has moved this buffer's bytes. False if the program had freed it.
    bool note_use(const Buffer& buffer) const;

    std::uint16_t handle_for(DeviceId device) const {
        const auto found = handles_.find(device);
        return found == handles_.end() ? no_address_handle : found->second;
    }

    // The one that a completion names.
    std::uint16_t reported_handle_for(DeviceId device) const {
        const std::uint16_t handle = handle_for(device);
        const bool late = handle != no_address_handle && Config::current().has(Quirk::late_handles) &&
                          srd::Clock::now() < peers_.at(handle).since + std::chrono::seconds(10);
        return late ? no_address_handle : handle;
    }

    std::optional<DeviceId> peer_at(std::uint16_t handle) const {
        const auto found = peers_.find(handle);
        return found == peers_.end() ? std::nullopt : std::optional(found->second.device);
    }

    // Address handles for one GID share a number.
    std::uint16_t hold_peer(DeviceId device) {
        std::uint16_t handle = handle_for(device);
        if (handle == no_address_handle) {
            for (handle = 0; peers_.contains(handle);) ++handle;
            peers_[handle].device = device;
            handles_[device] = handle;
        }
        ++peers_[handle].holders;
        return handle;
    }

    // Says whether that was the last holder.
    bool release_peer(DeviceId device) {
        const std::uint16_t handle = handle_for(device);
        if (--peers_[handle].holders > 0) return false;
        peers_.erase(handle);
        handles_.erase(device);
        return true;
    }

private:
    struct Peer {
        DeviceId device{};
        std::size_t holders = 0;
        srd::Time since = srd::Clock::now();
    };
    std::unordered_map<std::uint16_t, Peer> peers_;
    std::unordered_map<DeviceId, std::uint16_t> handles_;
};

}  // namespace efasim
