// An endpoint on a simulated network, served as the progress thread would serve it.
#pragma once

#include "rdm/endpoint.hpp"
#include "support/simulation.hpp"

namespace srd::test {

enum class Family { ipv4, ipv6 };

// 10.x.y.z or fd00::x:y:z.
inline Address host_address(std::size_t number, Family family = Family::ipv4, std::uint32_t qkey = 7) {
    Gid gid = family == Family::ipv4 ? Gid{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10} : Gid{0xfd};
    for (int byte = 0; byte < 3; ++byte) gid[15 - byte] = static_cast<std::uint8_t>((number + 1) >> 8 * byte);
    return {.qpn = 4000, .qkey = qkey, .gid = gid};
}

class SimulatedHost {
public:
    SimulatedHost(Simulation& simulation, const Address& address, std::size_t mtu, Settings settings = {})
        : settings(std::move(settings)),
          endpoint(this->settings, regions, unheard_alarm(),
                   {.open_queue_pairs =
                        [&](const QueuePairContext& context) {
                            return QueuePairs(simulation.open(
                                context, address, mtu - Simulation::ip_overhead(address.place())));
                        }}),
          simulation_(simulation) {
        endpoint.start({.addresses = &addresses,
                        .transmit_queue = &queue_,
                        .receive_queue = &queue_,
                        .report_source = true});
        simulation.drive(place(), [this] { return take_turn(); });
    }
    ~SimulatedHost() { simulation_.drive(place(), {}); }

    Place place() const { return endpoint.address().place(); }
    // For a caller that has posted something from outside `on_completion`.
    void wake() { simulation_.wake(place()); }

    void report_completions() {
        while (!queue_.empty()) {
            const rdm::Completion completion = queue_.front();
            rdm::Failure failure;
            if (completion.failed)
                failure = queue_.pop_failure().value_or(std::pair(completion, failure)).second;
            else
                queue_.pop();
            on_completion(completion, failure);
        }
    }

    std::function<void(const rdm::Completion&, const rdm::Failure&)> on_completion;
    Settings settings;
    RegionTable regions;
    rdm::AddressTable addresses;
    rdm::Endpoint endpoint;

private:
    // One for all, since each takes a descriptor.
    static Alarm& unheard_alarm() {
        static Alarm alarm;
        return alarm;
    }

    Time take_turn() {
        const Time now = simulation_.now();
        if (tick_at_ <= now) {
            endpoint.tick();
            tick_at_ = now + endpoint.tick_interval();
        }
        if (endpoint.poll(QueuePair::Depth::thorough) || !queue_.empty()) {
            report_completions();
            return now;
        }
        const Time wanted = endpoint.arm();
        return tick_at_ < wanted && endpoint.depends_on_peers() ? tick_at_ : wanted;
    }

    Simulation& simulation_;
    rdm::Waiter waiter_{false};
    rdm::CompletionQueue queue_{waiter_};
    Time tick_at_{};
};

}  // namespace srd::test
