#include "distance.hpp"

#include <algorithm>
#include <atomic>
#include <future>

#include "supervisor.hpp"

namespace bench {
namespace {

// Through a shared cache a store takes 40 to 120 ns, and between dies or sockets 200 or more.
constexpr double nearest_far_ns = 170;
constexpr unsigned trips_per_sample = 64, samples = 16;
constexpr Seconds probe_patience{0.05};

struct alignas(128) Turns {
    std::atomic<unsigned> count = 0;
};

// Gives the shortest sample, since an interruption only ever lengthens one.
std::optional<double> volley(int cpu, bool serves, Turns& ours, const Turns& theirs) {
    pin_to(cpu);
    const auto deadline = Clock::now() + probe_patience;
    std::optional<double> shortest;
    for (unsigned trip = 0; trip < samples * trips_per_sample;) {
        const auto start = Clock::now();
        for (const unsigned last = trip + trips_per_sample; trip < last;) {
            ++trip;
            if (serves) ours.count.store(trip, std::memory_order_release);
            for (unsigned looks = 1; theirs.count.load(std::memory_order_acquire) < trip; ++looks)
                if (looks % 65536 == 0 && Clock::now() > deadline) return std::nullopt;
            if (!serves) ours.count.store(trip, std::memory_order_release);
        }
        const double sample = Seconds(Clock::now() - start).count() * 1e9 / (2 * trips_per_sample);
        shortest = std::min(sample, shortest.value_or(sample));
    }
    return shortest;
}

}  // namespace

std::optional<double> measure_distance_ns(const std::array<int, 2>& cpus) {
    if (cpus[0] == cpus[1]) return std::nullopt;
    Turns served, returned;
    auto other = std::async(std::launch::async, [&] { return volley(cpus[1], false, returned, served); });
    return std::async(std::launch::async, [&] { return volley(cpus[0], true, served, returned); }).get();
}

const char* name_of(Closeness closeness) {
    return closeness == Closeness::near ? "near" : closeness == Closeness::far ? "far" : "unsteady";
}

void Distances::add(std::optional<double> distance_ns) {
    if (!distance_ns) return;
    sum_ += *distance_ns;
    ++count_;
    (*distance_ns < nearest_far_ns ? any_near_ : any_far_) = true;
}

Closeness Distances::closeness() const {
    return any_near_ == any_far_ ? Closeness::unsteady : any_near_ ? Closeness::near : Closeness::far;
}

}  // namespace bench
