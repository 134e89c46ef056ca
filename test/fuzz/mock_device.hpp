// A device whose packets move only when they are told to, and that holds its user to the contract.
#pragma once

#include <list>
#include <map>

#include "device/queue_pair.hpp"
#include "fuzz/input.hpp"

namespace srd::fuzz {

struct MockTraits {
    Abilities abilities;
    std::size_t capacity = 0;
    Handover handover = Handover::staged;
    bool borrows = false;
    bool slow_to_let_go = false;  // of loans and of windows
    bool pins = false;
};

struct MockRegistrar final : Registrar {
    const char* name() const override { return "mock"; }
    bool pins() const override { return true; }
    SharedRegistration register_memory(MutableBytes memory, Rights) override {
        return std::make_shared<Registration>(Registration{memory});
    }
};

struct MockLink final : Link {
    struct Sent {
        std::uint64_t number;
        Packet packet;
        Bytes loan;  // follows it, and is read as late as the contract allows
    };
    struct Exposed {
        MutableBytes memory;
        Direction direction;
    };

    MockLink(const MockTraits& traits, const Address& peer) : traits(traits), peer(peer) {
        abilities_ = traits.abilities;
    }

    MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t) override {
        check(!ended, "a link is not used after its end");
        check(least > 0 && least <= abilities_.packet_size && least <= most, "a reservation fits a packet");
        room = Packet(in_flight.size() < traits.capacity ? std::min(most, abilities_.packet_size) : 0);
        return room;
    }
    Handover commit(std::size_t size) override {
        check(size > 0 && size <= room.size(), "no more is committed than was reserved");
        room.resize(size);
        room.shrink_to_fit();
        in_flight.push_back({committed++, std::exchange(room, {})});
        return traits.handover;
    }
    bool borrows(const Slice&) const override { return traits.borrows; }
    void gather(std::size_t headers, const Slice& payload) override {
        check(traits.borrows && headers + payload.size <= room.size(), "a loan fits what was reserved");
        commit(headers);
        in_flight.back().loan = payload.bytes();
    }
    bool recall(Ticket ticket) override {
        if (hesitates()) return false;
        for (Sent& sent : in_flight)
            if (Ticket{sent.number} < ticket) take_in(sent);
        return true;
    }
    static void take_in(Sent& sent) {
        const Bytes loan = std::exchange(sent.loan, {});
        sent.packet.insert(sent.packet.end(), loan.begin(), loan.end());
    }
    // Not for a link that has failed, nor for long.
    bool hesitates() {
        advanced = true;
        return traits.slow_to_let_go && !cut && ++requests_to_let_go % 8 == 1;
    }
    Registrar* registrar() const override { return traits.pins ? &pinning : nullptr; }
    void ring_doorbell() override { check(!ended, "a link is not used after its end"); }
    Ticket take_ticket(Urgency) override { return Ticket{committed}; }
    bool delivered(Ticket ticket) override {
        return in_flight.empty() || Ticket{in_flight.front().number} >= ticket;
    }

    Window expose(const Slice& memory, Direction direction) override {
        if (!(direction == Direction::read ? abilities_.rdma_read : abilities_.rdma_write)) return {};
        windows[++last_key] = {memory.bytes(), direction};
        return {0, last_key};
    }
    bool withdraw(const Window& window, Direction) override {
        if (hesitates()) return false;
        check(windows.erase(window.key) == 1, "only an open window is withdrawn");
        return true;
    }
    bool start(const Rdma& rdma) override {
        check(rdma.local.size > 0 && rdma.local.size <= abilities_.rdma_size,
              "RDMA has a size that the link allows");
        check(!traits.pins || rdma.local.registration(), "RDMA has its registration");
        if (copy) return false;
        copy = rdma;
        return true;
    }
    void close() override {
        check(!ended && !copy, "a link is closed once, and with no RDMA under way");
        end();
    }
    void end() {
        ended = other->cut = true;
        std::erase_if(in_flight, [](const Sent& sent) { return !sent.loan.empty(); });
    }

    void deliver(std::size_t index) {
        const auto position = in_flight.begin() + static_cast<std::ptrdiff_t>(index);
        take_in(*position);
        other->arrived.push_back(std::move(position->packet));
        in_flight.erase(position);
        advanced = true;
    }

    Status run(const Rdma& rdma) const {
        const auto window = other->windows.find(rdma.remote.key);
        const std::uint64_t offset = rdma.remote.address + rdma.offset;
        if (window == other->windows.end() || window->second.direction != rdma.direction ||
            !fits_within(offset, rdma.local.size, window->second.memory.size()))
            return Status::remote_access;
        std::byte *local = rdma.local.start, *remote = &window->second.memory[offset];
        if (rdma.direction == Direction::write) std::swap(local, remote);
        std::memcpy(local, remote, rdma.local.size);
        return Status::ok;
    }

    MockTraits traits;
    mutable MockRegistrar pinning;
    Address peer;
    MockLink* other = nullptr;
    Packet room;
    std::deque<Sent> in_flight;
    std::vector<Packet> arrived;
    std::map<std::uint64_t, Exposed> windows;
    std::optional<Rdma> copy;
    std::uint64_t committed = 0, last_key = 0, requests_to_let_go = 0;
    bool advanced = false, cut = false, ended = false;
};

// The host with QP number n has links[n].
struct MockFabric {
    MockTraits traits;
    std::map<std::uint16_t, std::list<MockLink>> links;
};

class MockQueuePair final : public QueuePair {
public:
    MockQueuePair(LinkEvents& events, MockFabric& fabric, std::uint16_t qpn)
        : events_(events), fabric_(fabric), address_(private_address(qpn)) {}

    const Address& address() const override { return address_; }

    Link* connect(const Name& name) override {
        const Address& peer = name.first;
        MockLink& ours = fabric_.links[address_.qpn].emplace_back(fabric_.traits, peer);
        ours.other = &fabric_.links[peer.qpn].emplace_back(fabric_.traits, address_);
        ours.other->other = &ours;
        return &ours;
    }

    bool poll(Depth) override {
        bool worked = false;
        for (MockLink& link : fabric_.links[address_.qpn])
            if (!link.ended) worked |= poll(link);
        return worked;
    }

    Time arm() override { return never; }
    int descriptor() const override { return -1; }
    bool polls_descriptor() const override { return false; }
    bool drained() const override { return true; }
    void say_goodbye() override {
        for (MockLink& link : fabric_.links[address_.qpn]) link.end();
    }

private:
    bool poll(MockLink& link) {
        const bool worked = !link.arrived.empty() || link.copy || link.advanced || link.cut;
        if (!link.owner) check(events_.on_accept(link, link.peer), "a peer is accepted");
        if (const auto rdma = std::exchange(link.copy, std::nullopt))
            events_.on_rdma_done(link, rdma->token, link.run(*rdma));
        for (const Packet& packet : std::exchange(link.arrived, {})) events_.on_packet(link, packet);
        if (std::exchange(link.advanced, false)) events_.on_advance(link);
        if (link.cut) {
            link.copy.reset();
            events_.on_failure(link, Status::remote_abort);
            link.end();
            check(link.windows.empty(), "a link's windows close with it");
        }
        return worked;
    }

    LinkEvents& events_;
    MockFabric& fabric_;
    Address address_;
};

}  // namespace srd::fuzz
