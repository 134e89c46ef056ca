// Providers side by side. They take turns within each round, so that a machine whose speed drifts
// treats them alike.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distance.hpp"
#include "job.hpp"
#include "testbed.hpp"

namespace bench {

// Whatever is empty or zero takes the default for the placement.
struct ComparisonPlan {
    std::vector<std::string> providers;
    std::vector<std::uint64_t> sizes;  // a sweep in place of the usual rows
    std::vector<std::string> only;     // the rows whose names have one of these in them
    std::string ucx;                   // the path of ucx_perftest, to set UCX beside the providers
    std::string baseline;              // a directory with another build of the first provider
    unsigned threads = 0;              // rates of up to this many in place of the usual rows
    unsigned rounds = 0;
    double seconds = 0;
    bool quick = false;
    bool growth = false;
    bool limits = false;
    bool cold = false;
};

enum class Metric { mean_time, p99_round_trip, rate, bandwidth };

const char* unit_of(Metric metric);

// One provider's figures for one row, a value for each round; or why it has none.
struct Cell {
    std::string name;  // the provider, or the setting that UCX ran with
    std::vector<double> values;
    std::vector<Distances> distances;  // for each of those
    std::string resolved_provider;
    std::optional<ExitError> failure;

    std::optional<double> median() const;
};

// Between namespaces, each is a veth pair of its own.
enum class Network { plain, jumbo, lossy };
constexpr unsigned jumbo_mtu = 9000;

struct Row {
    std::string label;
    Metric metric;
    Job job;
    Network network = Network::plain;
    std::vector<Cell> cells;  // by provider; a limit has one

    std::optional<Cell> baseline;
    std::vector<Cell> ucx;  // by setting

    // With only the runs in which the cores were so. Those of different columns then pair up in their order.
    Row when(Closeness closeness) const;
    // These are of the first column.
    std::size_t runs() const { return cells.front().values.size(); }
    std::optional<double> distance_ns() const;

    // How many times better the first provider is than the best of the others, than its baseline, and than
    // UCX at its best.
    std::optional<double> advantage() const;
    std::optional<double> advantage_over_baseline() const;
    std::optional<double> advantage_over_ucx() const;

    // The setting that did best, or that says why none ran. Null where UCX has no part.
    const Cell* best_ucx() const;
};

struct Comparison {
    ComparisonPlan plan;
    JobPlacement placement;
    std::vector<Row> rows;
    std::vector<Row> limits;

    // As in Row, and without the rows that have no such run.
    Comparison when(Closeness closeness) const;
    // The row with the least advantage. Null if none has any.
    const Row* worst() const;
    // Whether its rows are set against the first, and so need all their rounds.
    bool shows_growth() const { return plan.growth || plan.threads != 0; }

    // A row's figure for one provider, as a multiple of the first row's.
    std::optional<double> growth(const Row& row, std::size_t provider) const;
    std::optional<double> growth_of_baseline(const Row& row) const;

    // The first provider's worst failure. One that lacks only some operations has not failed.
    std::optional<ExitError> failure() const;
};

Comparison compare(ComparisonPlan plan, JobPlacement placement, std::optional<bool> show_progress);

}  // namespace bench
