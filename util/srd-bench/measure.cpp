// A run is a series of batches. Around each, with the clock stopped, both sides lay patterns, meet,
// and check what arrived; so nothing but the operations themselves is inside the timed loop.
#include "measure.hpp"

#include <algorithm>

namespace bench {
namespace {

constexpr Seconds batch_length{0.01};  // long enough to hide the microseconds lost in starting one
constexpr Seconds settling_time{2};
constexpr std::size_t max_samples = 4'000'000;

struct Ready {};

class Pacer {
public:
    Pacer(Workload& workload, const Role& role) : workload_(workload), role_(role) {}

    Figures lead() {
        const Test test = role_.job.test;
        const Seconds length(is_round_trip(test) ? role_.job.seconds / 2 : role_.job.seconds);
        const Seconds warm_up = length * warm_up_share - lead_distinct_batch();
        if (warm_up > Seconds::zero()) lead_for(warm_up);

        const auto [iterations, elapsed] = lead_for(length);
        Figures figures{.operations = iterations * (is_round_trip(test) ? 1 : window)};
        const double us_per_second = is_ping_pong(test) ? 1e6 / 2 : 1e6;
        figures.mean_us = elapsed.count() / static_cast<double>(figures.operations) * us_per_second;
        if (is_round_trip(test)) {
            laps_.wanted = true;
            lead_for(length);
            laps_.wanted = false;
            figures.p50_us = percentile(50).count() * us_per_second;
            figures.p99_us = percentile(99).count() * us_per_second;
        }

        lead_distinct_batch();
        role_.partner.send(Batch{});
        await<Ready>();
        return figures;
    }

    void follow() {
        for (auto batch = await<Batch>(); batch.iterations != 0; batch = await<Batch>()) {
            workload_.prepare(batch);
            role_.partner.send(Ready{});
            workload_.follow(batch.iterations);
            check();
            role_.partner.send(Ready{});
        }
        role_.partner.send(Ready{});
    }

private:
    struct Total {
        std::uint64_t iterations = 0;
        Seconds elapsed{};
    };

    Seconds lead_distinct_batch() {
        return lead_batch({.iterations = is_round_trip(role_.job.test) ? window : 1, .seed = ++last_seed_});
    }

    Total lead_for(Seconds length) {
        Total total;
        do {
            const Seconds elapsed = lead_batch({.iterations = batch_iterations_});
            total.iterations += batch_iterations_;
            total.elapsed += elapsed;
            if (elapsed < std::min(batch_length, length) / 2) batch_iterations_ *= 2;
        } while (total.elapsed < length && samples_.size() < max_samples);
        return total;
    }

    Seconds lead_batch(const Batch& batch) {
        role_.partner.send(batch);
        workload_.prepare(batch);
        laps_.marks.assign(laps_.wanted ? batch.iterations : 0, {});  // takes the page faults now
        laps_.marks.clear();
        await<Ready>();

        const auto start = Clock::now();
        workload_.lead(batch.iterations, laps_);
        const Seconds elapsed = Clock::now() - start;

        await<Ready>();
        check();
        for (std::size_t i = 1; i < laps_.marks.size(); ++i)
            samples_.push_back(laps_.marks[i] - laps_.marks[i - 1]);
        return elapsed;
    }

    // Nothing tells a target that a write has landed, so a wrong payload gets some time to come right.
    void check() {
        const auto deadline = Clock::now() + settling_time;
        while (!workload_.arrived_intact()) {
            if (Clock::now() > deadline)
                throw ExitError(Exit::corrupt, "a payload of " + format_size(role_.job.size) +
                                                   " did not arrive as it was sent");
            workload_.progress();
            role_.heartbeat.beat();
        }
    }

    template <Plain Message>
    Message await() {
        while (!role_.partner.readable()) workload_.progress();
        role_.heartbeat.beat();
        return role_.partner.receive<Message>();
    }

    Seconds percentile(std::size_t percent) {
        const auto nth = samples_.begin() + static_cast<std::ptrdiff_t>(samples_.size() * percent / 100);
        std::nth_element(samples_.begin(), nth, samples_.end());
        return *nth;
    }

    Workload& workload_;
    const Role& role_;
    std::uint64_t batch_iterations_ = is_round_trip(role_.job.test) ? 2 : 1;  // a sample takes two marks
    std::uint64_t last_seed_ = 0;
    Laps laps_;
    std::vector<Clock::duration> samples_;
};

}  // namespace

Result measure(Workload& workload, const Role& role) {
    Pacer pacer(workload, role);
    Result result{.provider = workload.provider()};
    if (role.leads())
        result.figures = pacer.lead();
    else
        pacer.follow();
    return result;
}

}  // namespace bench
