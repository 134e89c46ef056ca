// SRD in software: the links of one socket, and which datagram belongs to which.
#pragma once

#include <memory>

#include "device/link_table.hpp"
#include "device/queue_pair.hpp"
#include "device/udp/link.hpp"

namespace srd::udp {

class UdpQueuePair final : public QueuePair, private DatagramEvents {
public:
    // `address` differs from the network's place when that is every interface. The listings start with it.
    UdpQueuePair(const QueuePairContext& context, std::unique_ptr<Network> network, const Address& address,
                 std::vector<Listing> listings = {});

    const Address& address() const override { return shared_.address; }
    Name name() const override { return name_of(shared_.address, shared_.listings); }
    Link* connect(const Name& peer) override;
    bool poll(Depth depth) override {
        return (depth == Depth::thorough || polls_descriptor()) && move_datagrams(depth);
    }
    Time arm() override;
    int descriptor() const override { return network_->descriptor(); }
    bool polls_descriptor() const override { return shared_.busy.load(std::memory_order_relaxed); }
    bool drained() const override;
    void say_goodbye() override;

private:
    [[gnu::noinline]] bool move_datagrams(Depth depth);
    bool gives_way();
    void trim_after_burst();
    void on_datagram(const Route& from, Bytes datagram, Congestion congestion) override;
    void on_trouble(const Route& to, Bytes quoted, Trouble trouble) override;
    void hold_sender(const Route& from, Bytes datagram);
    bool route_datagram(const Route& from, Bytes datagram, Congestion congestion);
    bool on_hello(const Route& from, const UdpHeader& header, Bytes body);
    void send_challenge(const Route& to, const UdpHeader& hello, std::uint8_t flags = 0);
    void send_reset(const Route& to, const UdpHeader& cause, Status status);

    UdpLink& add_link(const Address& peer, std::unique_ptr<Contact> contact);
    void remove_link(UdpLink& link);
    void admit(UdpLink& link);
    void end_predecessors(const UdpLink& link);

    std::unique_ptr<Network> network_;
    UdpLinkContext shared_;
    LinkTable<UdpLink, ConnectionId> links_;

    Time now_{};  // of this poll
    bool now_is_fresh_ = false;
    Time last_work_{};
    Time gives_way_until_{};
    std::uint64_t packets_within_host_ = 0;
    Time trim_at_ = never;
    std::uint64_t packets_counted_ = 0;
    bool leaving_ = false;
};

}  // namespace srd::udp
