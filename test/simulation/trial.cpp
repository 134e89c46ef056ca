#include "simulation/trial.hpp"

#include "base/text.hpp"

namespace srd::test {
namespace {

using Kind = Operation::Kind;

constexpr std::size_t max_inject_size = 4096;

class Trial {
public:
    Trial(std::uint64_t seed, bool verbose) : dice_(~seed), network_(seed), model_(network_, verbose) {}

    TrialResult run() {
        choose_network();
        living_.resize(dice_.between(2, 5));
        for (std::size_t slot = 0; slot < living_.size(); ++slot) start(slot);

        const double fault_rate = dice_.one_of({0.0, 0.01, 0.03});
        for (std::size_t steps = dice_.between(20, largest_ > 64 * KiB ? 120 : 400); steps > 0; --steps) {
            if (dice_.chance(fault_rate)) cause_fault();
            post_something();
            if (dice_.chance(0.2)) pass(some_time());
        }
        while (!agenda_.empty()) pass(agenda_.begin()->first - network_.now());

        for (Process* process : living_) model_.receive_everything(*process, largest_);
        settle();
        // Whatever happened, all can talk again: if not at the first try, then at the second.
        for (int round = 0; round < 2; ++round, settle()) {
            for (Process* from : living_) {
                for (Process* to : living_) model_.post({Kind::fetch_add, from, to});
            }
        }
        return {model_.conclude(), network_.trace};
    }

private:
    void choose_network() {
        network_.conditions = {.delay = dice_.one_of<Duration>({2us, 20us, 200us, 5ms}),
                               .time_per_byte = Simulation::Picoseconds(dice_.one_of({80, 800, 8000})),
                               .queue_bytes = dice_.one_of({32 * KiB, 256 * KiB, 4 * MiB}),
                               .marking_bytes = dice_.one_of({16 * KiB, SIZE_MAX}),
                               .socket_bytes = dice_.one_of({64 * KiB, 208 * KiB, 4 * MiB}),
                               .loss = dice_.one_of({0.0, 0.01, 0.05, 0.1, 0.2}),
                               .duplication = dice_.one_of({0.0, 0.02, 0.2}),
                               .reordering = dice_.one_of({0.0, 0.02, 0.2}),
                               .lag = dice_.one_of<Duration>({20us, 1ms, 50ms}),
                               .refusals = dice_.chance(0.5)};
        network_.routes.resize(dice_.one_of({1, 4, 16}));
        for (Simulation::Route& route : network_.routes)
            route.detour = dice_.between(0ns, network_.conditions.delay);
        const Simulation::Conditions& chosen = network_.conditions;
        model_.note(concat("delay ", chosen.delay / 1us, " us, loss ", chosen.loss, ", duplication ",
                           chosen.duplication, ", reordering ", chosen.reordering, " by ", chosen.lag / 1us,
                           " us, ", network_.routes.size(), " routes"));
    }

    void start(std::size_t slot) {
        Settings settings;
        settings.unexpected_bytes = dice_.one_of({16 * KiB, 32 * MiB});
        const auto qkey = static_cast<std::uint32_t>(everyone_.size() + 1);
        living_[slot] = &model_.start(host_address(slot, family_, qkey),
                                      dice_.one_of({1280, 1500, 9000, 9000}), settings);
        everyone_.push_back(living_[slot]);
    }

    void post_something() {
        Process* owner = living_[dice_.below(living_.size())];
        Process* peer = dice_.chance(0.05) ? everyone_[dice_.below(everyone_.size())]
                                           : living_[dice_.below(living_.size())];
        if (!owner->host) return;
        const Kind kind = dice_.one_of({Kind::send, Kind::send, Kind::send, Kind::receive, Kind::receive,
                                        Kind::write, Kind::read, Kind::fetch_add});
        Operation operation{kind, owner, peer, kind == Kind::fetch_add ? 0 : some_size()};
        if (kind == Kind::send || kind == Kind::receive) operation.tagged = dice_.chance(0.7);
        if (operation.tagged) operation.tag = dice_.below(4);
        if (kind == Kind::receive) {
            if (operation.tagged) operation.ignore = dice_.one_of<std::uint64_t>({0, 0, 1, UINT64_MAX});
            if (dice_.chance(0.5)) operation.peer = nullptr;
            if (dice_.chance(0.8)) operation.size = largest_;
        } else {
            operation.flags = some_flags(operation);
        }
        model_.post(operation);
    }

    std::uint64_t some_flags(const Operation& operation) {
        const bool is_source = operation.kind == Kind::send || operation.kind == Kind::write;
        if (is_source && operation.size <= max_inject_size && dice_.chance(0.2)) return FI_INJECT;
        std::uint64_t flags = FI_COMPLETION;
        if (dice_.chance(0.02)) flags |= FI_FENCE;
        if (dice_.chance(0.1)) flags |= FI_MORE;
        if (operation.kind == Kind::send && dice_.chance(0.3))
            flags |= dice_.one_of({FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE});
        return flags;
    }

    // Often near where a packet fills up, or the protocol changes.
    std::size_t some_size() {
        const auto edge = dice_.one_of<std::size_t>({100, 1250, 1450, 8950, rdm::wire::max_eager_size + 50});
        const std::size_t size =
            dice_.chance(0.4) ? edge - dice_.below(101) : dice_.below(largest_) >> dice_.below(8);
        return std::min(size, largest_);
    }

    Duration some_time() {
        return dice_.between(0ns, dice_.one_of<Duration>({5us, 100us, 100us, 2ms, 2ms, 50ms, timeout_ / 2}));
    }

    void cause_fault() {
        const std::size_t slot = dice_.below(living_.size());
        switch (dice_.below(4)) {
        case 0: return restart(slot);
        case 1: return spoil_route();
        default: return partition(slot, (slot + dice_.between(1, living_.size() - 1)) % living_.size());
        }
    }

    void restart(std::size_t slot) {
        if (!living_[slot]->host) return;
        model_.kill(*living_[slot]);
        after(dice_.chance(0.2) ? 2 * timeout_ : some_time(), [this, slot] { start(slot); });
    }

    // Short cuts must cost no operation, so all of a run's together stay well within the time-out.
    void partition(std::size_t from, std::size_t to) {
        const Place one = living_[from]->address.place(), other = living_[to]->address.place();
        if (network_.cuts.contains({one, other}) || network_.cuts.contains({other, one})) return;
        const bool brief = dice_.chance(0.5), both_ways = dice_.chance(0.7);
        const Duration length =
            brief ? dice_.between(0ns, patience_) : dice_.between(timeout_ / 2, 3 * timeout_);
        if (brief)
            patience_ -= length;
        else
            model_.excuse(one, other, network_.now() + length + timeout_ / 2);
        model_.note(concat(to_string(one), both_ways ? " and " : " to ", to_string(other), " is cut for ",
                           length / 1us, " us"));
        network_.cuts.insert({one, other});
        if (both_ways) network_.cuts.insert({other, one});
        after(length, [this, one, other] {
            network_.cuts.erase({one, other});
            network_.cuts.erase({other, one});
        });
    }

    // This excuses nothing either.
    void spoil_route() {
        Simulation::Route& route = network_.routes[0];
        if (network_.routes.size() == 16 && dice_.chance(0.5)) {
            route.dead = true;
            return model_.note("a route dies");
        }
        route.mtu = dice_.one_of({1280, 1500, 4000});
        route.reports_mtu = dice_.chance(0.5);
        model_.note(concat("a route's MTU becomes ", route.mtu, route.reports_mtu ? "" : ", silently"));
    }

    void after(Duration time, std::function<void()> action) {
        agenda_.emplace(network_.now() + time, std::move(action));
    }

    void pass(Duration time) {
        const Time end = network_.now() + time;
        while (!agenda_.empty() && agenda_.begin()->first <= end) {
            const auto due = agenda_.extract(agenda_.begin());
            network_.run_for(due.key() - network_.now());
            due.mapped()();
        }
        network_.run_for(end - network_.now());
    }

    void settle() {
        if (!network_.run_until([&] { return network_.quiet(); }, 30 * timeout_))
            throw Objection("the endpoints never come to rest");
    }

    Dice dice_;
    Simulation network_;
    Model model_;
    const Duration timeout_ = Settings().timeout;
    const Family family_ = dice_.one_of({Family::ipv4, Family::ipv6});
    const std::size_t largest_ = dice_.one_of({2 * KiB, 20 * KiB, 200 * KiB});
    Duration patience_ = timeout_ / 4;
    std::vector<Process*> living_;  // the latest at each place
    std::vector<Process*> everyone_;
    std::multimap<Time, std::function<void()>> agenda_;
};

}  // namespace

TrialResult run_trial(std::uint64_t seed, bool verbose) { return Trial(seed, verbose).run(); }

}  // namespace srd::test
