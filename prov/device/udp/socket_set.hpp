// A socket for each address of an endpoint, all on one port. Only those in use are read at every poll, so an
// address that carries nothing costs next to nothing.
#pragma once

#include <memory>

#include "device/udp/socket.hpp"

namespace srd::udp {

class SocketSet final : public Network {
public:
    // As for a Socket, where 0 is any port.
    SocketSet(std::span<const Interface> addresses, std::uint16_t port, PortRange ports, std::uint8_t dscp);

    Time now() const override { return Clock::now(); }
    Place place() const override { return first().place(); }
    std::size_t receive_window() const override { return first().receive_window(); }
    std::size_t datagram_size(const Route& to) const override {
        return members_[to.socket].socket->datagram_size(to);
    }
    std::vector<Way> ways_to(const Place& to) const override;
    bool takes_trains() const override { return members_[latest_].socket->takes_trains(); }
    Sent send(const Route& to, PathIndex path, const Train& train) override;
    bool receive(DatagramEvents& events, bool thorough) override;
    void expect_refusals() override;
    void trim() override;
    int descriptor() const override { return poller_.get(); }
    bool use_only_descriptor() override;

private:
    struct Member {
        std::unique_ptr<Socket> socket;
        unsigned reads_left = 0;  // before it counts as idle
        bool has_sent = false;
        bool watched = false;  // by the poller
    };

    const Socket& first() const { return *members_.front().socket; }
    void find_readable();
    bool watch(Member& member, bool wanted);

    std::vector<Member> members_;
    Descriptor poller_;
    std::size_t latest_ = 0;  // to have received, which is never idle
    std::uint64_t polls_since_sleep_ = 0;
};

}  // namespace srd::udp
