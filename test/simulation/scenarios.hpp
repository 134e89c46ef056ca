// Situations in which throughput, fairness or memory must keep within bounds.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace srd::test {

struct Figure {
    enum class Bound { at_least, at_most };

    std::string name;
    double value;
    Bound bound;
    double limit;

    bool holds() const { return bound == Bound::at_least ? value >= limit : value <= limit; }
};

struct Scenario {
    const char* name;
    // The seed decides how flows are hashed onto routes. It may throw an Objection.
    std::vector<Figure> (*run)(std::uint64_t seed);
};

std::span<const Scenario> scenarios();

}  // namespace srd::test
