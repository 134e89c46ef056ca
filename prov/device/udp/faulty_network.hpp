// FI_SRD_FAULTS: loses, repeats, reorders and delays the datagrams that another Network sends.
#pragma once

#include <map>
#include <memory>
#include <random>
#include <vector>

#include "base/settings.hpp"
#include "base/stats.hpp"
#include "device/udp/network.hpp"

namespace srd::udp {

class FaultyNetwork final : public Network {
public:
    FaultyNetwork(std::unique_ptr<Network> inner, const Faults& faults, Stats& stats)
        : inner_(std::move(inner)), faults_(faults), stats_(stats), random_(faults.seed) {}

    Time now() const override { return inner_->now(); }
    Place place() const override { return inner_->place(); }
    std::size_t receive_window() const override { return inner_->receive_window(); }
    std::size_t datagram_size(const Route& to) const override { return inner_->datagram_size(to); }
    std::vector<Way> ways_to(const Place& to) const override { return inner_->ways_to(to); }
    void expect_refusals() override { inner_->expect_refusals(); }
    Sent send(const Route& to, PathIndex path, const Train& train) override;
    bool receive(DatagramEvents& events, bool thorough) override;
    int descriptor() const override { return inner_->descriptor(); }
    bool use_only_descriptor() override { return inner_->use_only_descriptor(); }
    Time deadline() const override { return held_.empty() ? never : held_.begin()->first; }

private:
    struct Held {
        Route to;
        PathIndex path;
        std::vector<std::byte> datagram;
    };

    bool strikes(double probability);
    // False if the datagram cannot be read.
    bool forward(const Route& to, PathIndex path, const Train& datagram);

    std::unique_ptr<Network> inner_;
    Faults faults_;
    Stats& stats_;
    std::mt19937_64 random_;
    std::multimap<Time, Held> held_;
};

}  // namespace srd::udp
