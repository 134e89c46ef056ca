// The kernel's UDP, with segmentation offload in both directions where it works.
#pragma once

#include "base/descriptor.hpp"
#include "base/settings.hpp"
#include "device/socket_address.hpp"
#include "device/udp/network.hpp"

namespace srd::udp {

inline constexpr int wanted_socket_buffer = 4 * MiB;  // the kernel grants no more than its own limit

class Socket final : public Network {
public:
    enum class Offload { off, on };

    // Takes the place's port, or else a free one of `ports`.
    Socket(const Place& place, PortRange ports, Offload offload);

    // Found once, by sending a segmented datagram to ourselves.
    static Offload working_offload();

    Time now() const override { return Clock::now(); }
    Place place() const override { return place_; }
    std::size_t receive_window() const override { return receive_window_; }
    std::size_t datagram_size(const Place& to) const override;
    bool takes_trains() const override { return segmenting_; }
    Sent send(const Place& to, PathIndex path, const Train& train) override;
    bool receive(DatagramEvents& events, bool thorough) override;
    int descriptor() const override { return socket_.get(); }

private:
    // A socket that only sends. Connecting it to a peer that it keeps sending to saves a route look-up.
    struct Outlet {
        Descriptor socket;  // empty if it could not be opened
        Place last_peer;
        unsigned run = 0;
    };

    void bind(const Place& place, PortRange ports);
    Descriptor open_outlet() const;
    // The socket to send from, and the address to give it: none if it is connected.
    std::pair<const Descriptor&, const sockaddr*> choose_socket(PathIndex path, const SocketAddress& to);
    // Gives errno, or 0.
    int send_once(PathIndex path, const SocketAddress& to, const Train& train);
    bool receive_refusals(DatagramEvents& events);

    Descriptor socket_;
    std::array<std::optional<Outlet>, max_paths> outlets_;  // opened when first used
    Place place_;
    std::size_t receive_window_ = 0;
    bool segmenting_;
    bool errors_queued_ = false;
    bool was_idle_ = true;
    Mapping buffers_;
};

}  // namespace srd::udp
