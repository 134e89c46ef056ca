// Providers side by side. They take turns within each round, so that a machine whose speed drifts
// treats them alike.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "job.hpp"
#include "testbed.hpp"

namespace bench {

// Whatever is empty or zero takes the default for the placement.
struct ComparisonPlan {
    std::vector<std::string> providers;
    unsigned rounds = 0;
    double seconds = 0;
    bool quick = false;
    bool growth = false;
    bool limits = false;
};

enum class Metric { mean_time, p99_round_trip, rate, bandwidth };

const char* unit_of(Metric metric);

// One provider's figures for one row, a value for each round; or why it has none.
struct Cell {
    std::vector<double> values;
    std::string resolved_provider;
    std::optional<Failure> failure;

    std::optional<double> median() const;
};

struct Row {
    std::string label;
    Metric metric;
    Job job;
    bool lossy = false;
    std::vector<Cell> cells;  // by provider; a limit has one

    // How many times better the first provider is than the best of the others.
    std::optional<double> advantage() const;
};

struct Comparison {
    ComparisonPlan plan;
    Placement placement;
    std::vector<Row> rows;
    std::vector<Row> limits;

    // A growth row's figure for one provider, as a multiple of the first row's.
    std::optional<double> growth(const Row& row, std::size_t provider) const;

    // The first provider's worst failure. One that lacks only some operations has not failed.
    std::optional<Failure> failure() const;
};

Comparison compare(ComparisonPlan plan, Placement placement);

}  // namespace bench
