// How far apart two cores are. A hypervisor or a scheduler can change that at any time, and it moves every
// figure on one host severalfold.
#pragma once

#include <array>
#include <optional>

namespace bench {

// The time for a store on one core to be seen on the other. Nothing if they are one, or never ran together.
std::optional<double> measure_distance_ns(const std::array<int, 2>& cpus);

enum class Closeness { near, far, unsteady };

const char* name_of(Closeness closeness);

// The distances that were measured just before and after one run.
class Distances {
public:
    void add(std::optional<double> distance_ns);

    Closeness closeness() const;
    std::optional<double> mean_ns() const { return count_ > 0 ? std::optional(sum_ / count_) : std::nullopt; }

private:
    double sum_ = 0;
    int count_ = 0;
    bool any_near_ = false;
    bool any_far_ = false;
};

}  // namespace bench
