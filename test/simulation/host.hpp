// An endpoint on a simulated network, served as the progress thread would serve it.
#pragma once

#include <stdexcept>

#include "base/text.hpp"
#include "rdm/endpoint.hpp"
#include "support/host_memory.hpp"
#include "support/simulation.hpp"

namespace srd::test {

struct Objection : std::runtime_error {
    using std::runtime_error::runtime_error;
};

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
        endpoint.defer_to(deferred_);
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

    // Into the provider, for what must work even with no memory to be had.
    template <class Call>
    std::invoke_result_t<Call> call(const char* name, Call call) try {
        wake();
        const HostMemory::Use use(&memory);
        return call();
    } catch (const std::bad_alloc&) {
        throw Objection(concat("an allocation that failed was thrown out of ", name));
    }

    // As by SIGSTOP and SIGCONT.
    void set_stopped(bool stopped) { simulation_.set_stopped(place(), stopped); }
    bool stopped() const { return simulation_.stopped(place()); }
    // The program computes, so it reads its queue only when report_completions() is called.
    void set_busy(bool busy) {
        report_completions();
        busy_ = busy;
    }
    bool busy() const { return busy_; }
    // No entry that is being reported is older.
    Time unread_since() const { return busy_ ? read_at_ : simulation_.now(); }

    // As fi_close does. `then` may destroy the host.
    void close(std::function<void()> then) {
        call("begin_closing", [&] { endpoint.begin_closing(); });
        on_closed_ = std::move(then);
    }

    void report_completions() {
        while (!queue_.empty()) {
            const auto [completion, failure] = pop_entry();
            on_completion(completion, failure);
        }
        read_at_ = simulation_.now();
    }

    std::function<void(const rdm::Completion&, const rdm::Failure&)> on_completion;
    HostMemory memory;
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

    std::pair<rdm::Completion, rdm::Failure> pop_entry() {
        const HostMemory::Use use(&memory);
        const std::pair<rdm::Completion, rdm::Failure> entry(queue_.front(), {});
        if (entry.first.failed()) return queue_.pop_failure().value_or(entry);
        queue_.pop();
        return entry;
    }

    Time take_turn() {
        const Time next = serve();
        if (said_goodbye_ && !endpoint.owes_delivery()) {
            std::exchange(on_closed_, {})();
            return never;
        }
        if (busy_ || queue_.empty()) return next;
        report_completions();
        return simulation_.now();
    }

    Time serve() try {
        const HostMemory::Use use(&memory);
        return on_closed_ ? wind_down(simulation_.now()) : stand_in(simulation_.now());
    } catch (const std::bad_alloc&) {
        throw Objection("an allocation that failed was thrown out of a poll");
    }

    // As ProgressThread does, so that whatever it would sleep through is never done.
    Time stand_in(Time now) {
        const bool stirred = !endpoint.activity().parked();
        if (sweep_at_ <= now) {
            sweep_at_ = endpoint.sweep(now);
            ticking_ = true;
        }
        if (tick(now)) ticking_ = endpoint.depends_on_peers();
        const bool worked = endpoint.poll(QueuePair::Depth::thorough);
        deferred_.take();  // they only ask the allocator to trim itself
        if (stirred || worked) {
            ticking_ = true;
            sweep_at_ = std::min(sweep_at_, now + rdm::Housekeeping::interval);
        }
        endpoint.activity().set_parked(!worked);
        return worked ? now : std::min({endpoint.arm(), sweep_at_, ticking_ ? tick_at_ : never});
    }

    // As WorkerGroup does.
    Time wind_down(Time now) {
        tick(now);
        const bool worked = endpoint.poll(QueuePair::Depth::thorough);
        if (said_goodbye_ || endpoint.owes_delivery())
            return worked ? now : std::min(endpoint.arm(), tick_at_);
        endpoint.say_goodbye();
        said_goodbye_ = true;
        return now;
    }

    bool tick(Time now) {
        if (now < tick_at_) return false;
        endpoint.tick();
        tick_at_ = now + endpoint.tick_interval();
        return true;
    }

    Simulation& simulation_;
    rdm::Waiter waiter_{false};
    rdm::CompletionQueue queue_{waiter_};
    Deferred deferred_;
    Time tick_at_{};
    bool ticking_ = true;
    Time sweep_at_ = never;
    Time read_at_{};
    bool busy_ = false;
    std::function<void()> on_closed_;  // set while it is closing
    bool said_goodbye_ = false;
};

}  // namespace srd::test
