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

        const double fault_rate = dice_.one_of({0.0, 0.01, 0.03, 0.06});
        const double flood_rate = dice_.chance(0.1) ? 0.01 : 0;
        const double upset_rate = dice_.one_of({0.0, 0.03, 0.2});
        for (std::size_t steps = dice_.between(20, largest_ > 64 * KiB ? 120 : 400); steps > 0; --steps) {
            if (dice_.chance(fault_rate)) cause_fault();
            post_something();
            if (dice_.chance(flood_rate)) flood();
            if (dice_.chance(upset_rate)) change_plans();
            if (dice_.chance(0.2)) pass(some_time());
        }
        finish_agenda();

        // Those that are closing may be waiting for these receives, and their successors then need some too.
        calm_ = true;
        for (Process* process : living_) calm_down(*process);
        do {
            finish_agenda();
            // A peer that lives would be watched for ever.
            model_.cancel_receives([](const Record& receive) { return receive.peer && receive.peer->host; });
            settle();
        } while (!agenda_.empty());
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
        settings.unexpected_bytes = dice_.one_of({KiB, 16 * KiB, 32 * MiB, 32 * MiB});
        settings.strict_ah = dice_.chance(0.5);
        const auto qkey = static_cast<std::uint32_t>(everyone_.size() + 1);
        living_[slot] = &model_.start(host_address(slot, family_, qkey),
                                      dice_.one_of({1280, 1500, 9000, 9000}), settings);
        everyone_.push_back(living_[slot]);
        calm_ ? calm_down(*living_[slot]) : fail_allocations(*living_[slot], usual_want_);
    }

    void calm_down(Process& process) {
        if (process.host) fail_allocations(process, 0);
        if (!process.open()) return;
        for (const Process* peer : living_) {
            if (peer->host) model_.insert_address(process, *peer);
        }
        model_.receive_everything(process, largest_);
    }

    Process& anyone_living() { return *living_[dice_.below(living_.size())]; }
    Process& some_peer() {
        return dice_.chance(0.05) ? *everyone_[dice_.below(everyone_.size())] : anyone_living();
    }

    void post_something() {
        Process* const owner = &anyone_living();
        Process* const peer = &some_peer();
        if (!owner->can_call() || !owner->knows(*peer)) return;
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

    // More than the first slab of any pool takes, or the first room in a queue.
    void flood() {
        Operation operation{dice_.one_of({Kind::send, Kind::send, Kind::write, Kind::read}), &anyone_living(),
                            &anyone_living(), dice_.below(2 * KiB)};
        if (!operation.owner->can_call() || !operation.owner->knows(*operation.peer)) return;
        operation.flags = some_flags(operation);
        for (std::size_t count = dice_.between(100, 600); count > 0; --count) model_.post(operation);
    }

    std::uint64_t some_flags(const Operation& operation) {
        if (operation.is_source() && operation.size <= max_inject_size && dice_.chance(0.2)) return FI_INJECT;
        std::uint64_t flags = FI_COMPLETION;
        if (dice_.chance(0.02)) flags |= FI_FENCE;
        if (dice_.chance(0.1)) flags |= FI_MORE;
        if (operation.kind == Kind::send && dice_.chance(0.3))
            flags |= dice_.one_of(
                {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE});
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

    // What a program may do to its own operations, most often to those that are still under way.
    void change_plans() {
        if (model_.operations() == 0) return;
        const std::size_t id =
            model_.operations() - 1 - (dice_.below(model_.operations()) >> dice_.below(10));
        if (dice_.chance(0.5)) pass(dice_.between(0ns, 6 * network_.conditions.delay));
        switch (dice_.below(7)) {
        case 0: return remove_address(anyone_living(), some_peer());
        case 1:
        case 2: return model_.cancel(id);
        default: return close_region(id, dice_.one_of({Model::Side::local, Model::Side::remote}));
        }
    }

    void remove_address(Process& process, const Process& peer) {
        model_.remove_address(process, peer);
        if (dice_.chance(0.7)) after(some_time(), [&] { model_.insert_address(process, peer); });
    }

    void close_region(std::size_t id, Model::Side side, Duration waited = {}) {
        if (model_.close_region(id, side)) return;
        if (waited > 30 * timeout_) throw Objection(concat("a region of operation ", id, " never closes"));
        const Duration pause = 1ms + waited / 4;
        after(pause, [=, this] { close_region(id, side, waited + pause); });
    }

    void cause_fault() {
        const std::size_t slot = dice_.below(living_.size());
        Process& process = *living_[slot];
        switch (dice_.below(12)) {
        case 0: return kill(slot);
        case 1:
        case 2: return close(slot);
        case 3: return spoil_route();
        case 4:
        case 5: return stop(process);
        case 6: return dice_.chance(0.3) ? stop_job() : compute(process);
        case 7:
        case 8: return run_short(process);
        default: return partition(slot, (slot + dice_.between(1, living_.size() - 1)) % living_.size());
        }
    }

    void kill(std::size_t slot) {
        if (!living_[slot]->host) return;
        model_.kill(*living_[slot]);
        restart(slot);
    }

    void close(std::size_t slot) {
        if (living_[slot]->can_call()) model_.close(*living_[slot], [this, slot] { restart(slot); });
    }

    void restart(std::size_t slot) {
        after(dice_.chance(0.2) ? 2 * timeout_ : some_time(), [this, slot] { start(slot); });
    }

    void stop(Process& process) {
        if (!process.host || process.host->stopped()) return;
        const bool brief = dice_.chance(0.5);
        const Duration length = brief ? brief_outage() : long_outage();
        for (const Process* other : living_) {
            if (!brief && other != &process) excuse(process.address.place(), other->address.place(), length);
        }
        stop_for(process, length);
    }

    // This excuses nothing, unless a process starts meanwhile.
    void stop_job() {
        if (!std::ranges::all_of(living_, &Process::can_call)) return;
        const Duration length = long_outage();
        for (Process* process : living_) stop_for(*process, length + dice_.between(0ns, 1ms));
        pass(length + 1ms);
    }

    void stop_for(Process& process, Duration length) {
        process.host->report_completions();
        process.host->set_stopped(true);
        hinder(process, " stops", length, [&] { process.host->set_stopped(false); });
    }

    // However long it takes, this excuses nothing.
    void compute(Process& process) {
        if (!process.can_call() || process.host->busy()) return;
        process.host->set_busy(true);
        hinder(process, " computes", long_outage(), [&] { process.host->set_busy(false); });
    }

    // Nor does this.
    void run_short(Process& process) {
        if (!process.host) return;
        fail_allocations(process, dice_.one_of({0.5, 1.0, 1.0}));
        hinder(process, " is short of memory", dice_.chance(0.05) ? long_outage() : brief_outage(),
               [&] { fail_allocations(process, usual_want_); });
    }

    void fail_allocations(Process& process, double probability) {
        process.host->memory.fail(probability, dice_.below(UINT64_MAX));
    }

    void hinder(Process& process, const char* how, Duration length, std::function<void()> relieve) {
        model_.note(concat("process ", process.number, how, " for ", length / 1us, " us"));
        process.hindered_until = std::max(process.hindered_until, network_.now() + length);
        after(length, [&process, relieve = std::move(relieve)] {
            if (process.host) relieve();
        });
    }

    // These must cost no operation, so all of a run's together stay well within the time-out.
    Duration brief_outage() {
        const Duration length = dice_.between(0ns, patience_);
        patience_ -= length;
        return length;
    }
    Duration long_outage() { return dice_.between(timeout_ / 2, 3 * timeout_); }
    void excuse(const Place& one, const Place& other, Duration outage) {
        model_.excuse(one, other, network_.now() + outage + timeout_ / 2);
    }

    void partition(std::size_t from, std::size_t to) {
        const Place one = living_[from]->address.place(), other = living_[to]->address.place();
        if (network_.cuts.contains({one, other}) || network_.cuts.contains({other, one})) return;
        const bool brief = dice_.chance(0.5), both_ways = dice_.chance(0.7);
        const Duration length = brief ? brief_outage() : long_outage();
        if (!brief) excuse(one, other, length);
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

    // A process that finishes closing adds to the agenda meanwhile.
    void pass(Duration time) {
        for (const Time end = network_.now() + time;;) {
            const Time next = agenda_.empty() ? never : agenda_.begin()->first;
            if (next <= network_.now())
                agenda_.extract(agenda_.begin()).mapped()();
            else if (network_.now() < end)
                network_.advance(std::min(next, end));
            else
                return;
        }
    }

    void finish_agenda() {
        while (!agenda_.empty()) pass(agenda_.begin()->first - network_.now());
    }

    void settle() {
        if (!network_.run_until([&] { return network_.quiet() || !agenda_.empty(); }, 30 * timeout_))
            throw Objection("the endpoints never come to rest");
    }

    Dice dice_;
    Simulation network_;
    Model model_;
    const Duration timeout_ = Settings().timeout;
    const Family family_ = dice_.one_of({Family::ipv4, Family::ipv6});
    const std::size_t largest_ = dice_.one_of({2 * KiB, 20 * KiB, 300 * KiB});
    // How often an allocation fails, outside the spells in which most do.
    const double usual_want_ = dice_.one_of({0.0, 0.0, 0.02, 0.2});
    bool calm_ = false;
    Duration patience_ = timeout_ / 4;
    std::vector<Process*> living_;  // the latest at each place
    std::vector<Process*> everyone_;
    std::multimap<Time, std::function<void()>> agenda_;
};

}  // namespace

TrialResult run_trial(std::uint64_t seed, bool verbose) { return Trial(seed, verbose).run(); }

}  // namespace srd::test
