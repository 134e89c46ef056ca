// A whole endpoint, on links whose peers are the test.
#pragma once

#include "rdm/endpoint.hpp"
#include "rdm/rig.hpp"

namespace srd::rdm {

// An endpoint with all that it is bound to.
struct Host {
    // `open` gives one queue pair, or QueuePairs.
    explicit Host(const std::invocable<const QueuePairContext&> auto& open)
        : endpoint(settings, regions, alarm,
                   {[&](const auto& context) { return QueuePairs(open(context)); }}) {
        endpoint.defer_to(deferred);
        endpoint.start({.addresses = &addresses, .transmit_queue = &queue, .receive_queue = &queue});
    }
    bool poll() { return endpoint.poll(QueuePair::Depth::thorough); }

    Settings settings;
    RegionTable regions;
    Alarm alarm;
    AddressTable addresses;
    Waiter waiter{false};
    CompletionQueue queue{waiter};
    Deferred deferred;
    Endpoint endpoint;
};

// The peer with QP number n is behind links[n - 1].
class FakeQueuePair final : public QueuePair {
public:
    FakeQueuePair(LinkEvents& events, std::span<FakeLink> links) : events_(events), links_(links) {}

    const Address& address() const override { return address_; }
    Link* connect(const Name& peer) override { return &links_[peer.first.qpn - 1]; }
    bool poll(Depth) override {
        for (FakeLink& link : links_) {
            for (const Packet& packet : std::exchange(link.incoming, {})) events_.on_packet(link, packet);
            if (std::exchange(link.advanced, false) && !link.closed) events_.on_advance(link);
        }
        return false;
    }
    Time arm() override { return never; }
    int descriptor() const override { return -1; }
    bool polls_descriptor() const override { return false; }
    bool drained() const override { return true; }
    void say_goodbye() override {}

private:
    LinkEvents& events_;
    std::span<FakeLink> links_;
    Address address_ = loopback_address(100);
};

// With peers that have connected and been inserted, so that peer n has index n. The test raises their events.
struct Crowd {
    explicit Crowd(std::size_t count) : links(count), numbers(count) {
        for (std::size_t peer = 0; peer < count; ++peer) {
            host.addresses.insert(address_of(peer));
            events->on_accept(links[peer], address_of(peer));
        }
    }
    static Address address_of(std::size_t peer) {
        return loopback_address(static_cast<std::uint16_t>(peer + 1));
    }

    void arrive(std::size_t peer, std::uint64_t tag, Bytes payload = {}) {
        events->on_packet(links[peer], encode(wire::Message{wire::tagged, numbers[peer]++, tag}, payload));
    }

    std::vector<FakeLink> links;
    std::vector<std::uint32_t> numbers;
    LinkEvents* events = nullptr;
    Host host{[this](const QueuePairContext& context) {
        events = &context.events;
        return std::make_unique<FakeQueuePair>(context.events, std::span<FakeLink>());
    }};
};

}  // namespace srd::rdm
