// The memory and the peers that a queue pair may reach.
#pragma once

#include <unordered_map>

#include "abi.hpp"
#include "host/config.hpp"
#include "pinning.hpp"

namespace efasim {

struct EmulatedMr {
    PinnedMemory memory;
    std::uint64_t address;  // by which requests name its first byte
    unsigned access;
};

class EmulatedPd {
public:
    std::unordered_map<std::uint32_t, EmulatedMr> regions;  // by key

    // Nothing unless the key is ours, covers the buffer and grants `access`.
    std::optional<MutableBytes> locate(const Buffer& buffer, unsigned access) const {
        const auto found = regions.find(buffer.key);
        if (found == regions.end()) return std::nullopt;
        const EmulatedMr& region = found->second;
        const std::uint64_t heeded =
            Config::current().has(Quirk::short_addresses) ? (1ULL << 48) - 1 : UINT64_MAX;
        const std::uint64_t offset = (buffer.address - region.address) & heeded;
        const MutableBytes memory = region.memory.bytes();
        if ((access & ~region.access) || !srd::fits_within(offset, buffer.length, memory.size()))
            return std::nullopt;
        return memory.subspan(offset, buffer.length);
    }

    std::size_t peer_count() const { return peers_.size(); }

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
