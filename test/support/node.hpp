// A queue pair's user, which sends numbered packets and records every event.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "device/device.hpp"
#include "device/socket_address.hpp"

namespace srd::test {

using Numbers = std::vector<std::uint32_t>;

inline Numbers first_numbers(std::size_t count) {
    Numbers numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
}

inline Address loopback_address(std::uint16_t qpn, std::uint32_t qkey = 7) {
    return {.qpn = qpn, .qkey = qkey, .gid = ipv4_loopback};
}

// One end of a link. A packet's size and contents follow from its number.
struct End {
    static std::size_t size_of(std::uint32_t number) {
        return sizeof number + number * 397 % (guaranteed_packet_size - sizeof number + 1);
    }

    // Sends until `total` packets have gone, and says false if the link was full first.
    bool send_up_to(std::uint32_t total) {
        for (; !failure && sent < total; ++sent) {
            const std::size_t size = size_of(sent);
            MutableBytes room = link->reserve(size, size);
            if (room.empty()) break;
            put(room, sent);
            std::memset(room.data(), static_cast<int>(sent), room.size());
            link->commit(size);
        }
        if (!failure) link->ring_doorbell();
        return sent >= total;
    }

    void record(Bytes packet) {
        const std::size_t size = packet.size();
        const std::uint32_t number = take<std::uint32_t>(packet).value_or(UINT32_MAX);
        const std::vector<std::byte> rest(packet.size() + 1, static_cast<std::byte>(number));
        const bool intact =
            size == size_of(number) && !std::memcmp(packet.data(), rest.data(), packet.size());
        received.push_back(intact ? number : UINT32_MAX);
    }

    bool got_exactly(std::size_t count) const {
        Numbers sorted = received;
        std::sort(sorted.begin(), sorted.end());
        return sorted == first_numbers(count);
    }

    Link* link = nullptr;
    Address peer;
    std::uint32_t sent = 0;
    Numbers received;
    bool refusing = false;  // its packets, as Node::refuses does those of all links
    unsigned advances = 0;
    unsigned signs_of_life = 0;
    std::optional<Status> failure;
    std::map<PoolId, Status> rdma_results;
    Numbers immediates;
};

struct Node final : LinkEvents {
    QueuePairContext context() {
        return {.events = *this,
                .settings = settings,
                .stats = stats,
                .activity = activity,
                .protocol_version = protocol_version};
    }
    const Address& address() const { return queue_pair->address(); }
    bool poll() { return queue_pair && queue_pair->poll(QueuePair::Depth::thorough); }

    End& connect(const Name& name) {
        const Address& peer = name.first;
        Link* link = queue_pair->connect(name);
        if (!link) throw std::runtime_error("the device cannot reach " + to_string(peer.place()));
        return add(*link, peer);
    }

    End& add(Link& link, const Address& peer) {
        ends.push_back({&link, peer});
        link.owner = &ends.back();
        return ends.back();
    }

    static End& end_of(Link& link) { return *static_cast<End*>(link.owner); }
    bool on_accept(Link& link, const Address& peer) override {
        if (accepting) add(link, peer);
        return accepting;
    }
    bool on_packet(Link& link, Bytes packet) override {
        if (refuses() || end_of(link).refusing) return false;
        end_of(link).record(packet);
        return true;
    }
    void on_advance(Link& link) override { ++end_of(link).advances; }
    void on_alive(Link& link) override { ++end_of(link).signs_of_life; }
    void on_rdma_done(Link& link, PoolId token, Status status) override {
        end_of(link).rdma_results[token] = status;
    }
    bool on_immediate(Link& link, const Immediate& immediate) override {
        if (refuses()) return false;
        end_of(link).immediates.push_back(immediate.data);
        return true;
    }
    void on_failure(Link& link, Status status) override { end_of(link).failure = status; }

    // Asked for each packet and immediate, as if memory had run out.
    std::function<bool()> refuses = [] { return false; };
    Settings settings;
    Stats stats;
    Alarm alarm;
    Activity activity{alarm};
    std::uint8_t protocol_version = 0;
    bool accepting = true;
    std::deque<End> ends;
    std::unique_ptr<srd::Device> device;  // where the queue pair needs one
    std::unique_ptr<QueuePair> queue_pair;
};

}  // namespace srd::test
