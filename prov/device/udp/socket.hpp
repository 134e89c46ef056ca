// The kernel's UDP, with segmentation offload in both directions where it works.
#pragma once

#include "base/descriptor.hpp"
#include "base/settings.hpp"
#include "device/interfaces.hpp"
#include "device/udp/inlet.hpp"
#include "device/udp/outlets.hpp"

namespace srd::udp {

inline constexpr int wanted_socket_buffer = 4 * MiB;  // the kernel grants no more than its own limit

class Socket final : public Network {
public:
    enum class Offload { off, on };

    // Takes the place's port, or else a free one of `ports`. Its routes have the place's number for the
    // socket. Given the interface, it also takes an address that is not usable at the moment.
    Socket(const Route& place, PortRange ports, Offload offload, std::uint8_t dscp = 0,
           const Interface& interface = {});

    // Found once, by sending a segmented datagram to ourselves.
    static Offload working_offload();

    Time now() const override { return Clock::now(); }
    Place place() const override { return place_; }
    std::size_t receive_window() const override { return receive_window_; }
    std::size_t datagram_size(const Route& to) const override;
    std::vector<Way> ways_to(const Place& to) const override;
    bool takes_trains() const override { return segmenting_; }
    Sent send(const Route& to, PathIndex path, const Train& train) override;
    bool receive(DatagramEvents& events, bool thorough) override;
    void expect_refusals() override { errors_queued_ = true; }
    void trim() override;
    int descriptor() const override { return socket_.get(); }
    bool use_only_descriptor() override {
        inlet_.retire();
        return !inlet_.is_open();
    }

private:
    Descriptor open(std::uint8_t dscp) const;
    Descriptor open_bound(PortRange ports, std::uint8_t dscp) const;
    bool receive_datagrams(DatagramEvents& events, bool thorough);
    bool read_receiver(DatagramEvents& events, bool thorough);
    bool receive_refusals(DatagramEvents& events);

    Interface interface_;
    Route place_;
    Descriptor socket_;
    Outlets outlets_{socket_, place_, interface_.scope()};
    Inlet inlet_{socket_, place_, interface_.scope()};
    unsigned inlet_reads_ = 0;
    std::size_t receive_window_ = 0;
    bool segmenting_;
    bool errors_queued_ = false;
    bool was_idle_ = true;
    Mapping buffers_;
};

}  // namespace srd::udp
