#include "compare.hpp"

#include <algorithm>
#include <iostream>
#include <span>
#include <sstream>

namespace bench {
namespace {

constexpr double default_loss = 0.01;

Row row(const std::string& name, Metric metric, Test test, std::uint64_t size) {
    return {name + ", " + format_size(size), metric, Job{.test = test, .size = size}};
}

Row latency(std::uint64_t size) { return row("Latency", Metric::mean_time, Test::latency, size); }
Row message_rate() { return row("Message rate", Metric::rate, Test::rate, 8); }
Row bandwidth(std::uint64_t size) { return row("Bandwidth", Metric::bandwidth, Test::bandwidth, size); }
Row write() { return row("Write", Metric::bandwidth, Test::write, MiB); }
Row read() { return row("Read", Metric::bandwidth, Test::read, MiB); }

std::vector<Row> growth_rows(bool one_host) {
    const std::uint32_t peers = one_host ? 63 : 1000;
    return {latency(8),
            {"With 10000 other tags posted", Metric::mean_time, Job{.posted_tags = 10'000}},
            {"With " + std::to_string(peers) + " idle peers", Metric::mean_time, Job{.idle_peers = peers}},
            {"With FI_THREAD_SAFE", Metric::mean_time, Job{.thread_safe = 1}}};
}

std::vector<Row> speed_rows(bool one_host) {
    if (!one_host) return {latency(8), message_rate(), bandwidth(64 * KiB), bandwidth(MiB), write(), read()};
    return {latency(8),
            latency(4 * KiB),
            message_rate(),
            bandwidth(64 * KiB),
            bandwidth(MiB),
            write(),
            read(),
            row("Write rate", Metric::rate, Test::write, 8),
            {"Fetch-add round trip", Metric::mean_time, Job{.test = Test::fetch_add}}};
}

void add_loss_rows(std::vector<Row>& rows, double loss) {
    for (Row lossy : {row("mean latency", Metric::mean_time, Test::latency, 8),
                      row("p99 round trip", Metric::p99_round_trip, Test::latency, 8),
                      row("bandwidth", Metric::bandwidth, Test::bandwidth, MiB)}) {
        std::ostringstream label;
        label << loss * 100 << "% loss: " << lossy.label;
        lossy.label = label.str();
        lossy.lossy = true;
        rows.push_back(std::move(lossy));
    }
}

std::vector<Row> limit_rows(bool one_host) {
    if (!one_host)
        return {row("Raw UDP latency", Metric::mean_time, Test::udp_latency, 8),
                row("Raw UDP with GSO and GRO", Metric::bandwidth, Test::udp_bandwidth, MiB)};
    return {row("Cache-line latency", Metric::mean_time, Test::cache_line, 8),
            row("Copy through a ring", Metric::bandwidth, Test::ring, 64 * KiB),
            row("Copy through a ring", Metric::bandwidth, Test::ring, MiB),
            row("Cross-memory copy", Metric::bandwidth, Test::cross_memory, MiB)};
}

void apply_defaults(ComparisonPlan& plan, bool one_host) {
    if (plan.rounds == 0) plan.rounds = plan.quick ? 3 : 5;
    if (plan.seconds == 0) plan.seconds = plan.quick ? 0.1 : 0.5;
    if (!plan.providers.empty()) return;
    if (plan.growth)
        plan.providers = {"srd"};  // a thousand endpoints of some providers take gigabytes
    else if (one_host)
        plan.providers = {"srd", "shm", "sm2"};
    else
        plan.providers = {"srd", "tcp", "udp;ofi_rxd"};
}

double value_of(const Row& row, const Figures& figures) {
    switch (row.metric) {
    case Metric::mean_time: return figures.mean_us;
    case Metric::p99_round_trip: return 2 * figures.p99_us;
    case Metric::rate: return figures.million_per_second();
    case Metric::bandwidth: return figures.gigabytes_per_second(row.job.size);
    }
    return 0;
}

std::optional<double> median_ratio(const Cell& above, const Cell& below) {
    Cell ratios;
    for (std::size_t round = 0; round < std::min(above.values.size(), below.values.size()); ++round)
        ratios.values.push_back(above.values[round] / below.values[round]);
    return ratios.median();
}

// Rewrites one line of a terminal, and stays out of logs.
void show_progress(const std::string& text) {
    if (isatty(STDERR_FILENO) != 0) std::cerr << "\r\033[K" << text << std::flush;
}

// One run, which feeds all the rows that report on it. A provider that has failed is not tried again.
void run_once(const Testbed& testbed, const std::string& provider, std::size_t column, std::span<Row> rows) {
    if (rows.front().cells[column].failure) return;
    try {
        const Result result = testbed.run(provider, rows.front().job);
        for (Row& row : rows) {
            row.cells[column].values.push_back(value_of(row, result.figures));
            row.cells[column].resolved_provider = result.provider;
        }
    } catch (const Failure& failure) {
        if (failure.status() == Status::usage) throw;
        for (Row& row : rows) row.cells[column] = {.failure = failure};
    }
}

}  // namespace

const char* unit_of(Metric metric) {
    if (metric == Metric::rate) return "M/s";
    return metric == Metric::bandwidth ? "GB/s" : "us";
}

std::optional<double> Cell::median() const {
    if (values.empty()) return std::nullopt;
    std::vector<double> sorted = values;
    std::sort(sorted.begin(), sorted.end());
    return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
}

// Ratios are taken within each round, where both saw the same machine, and their median is given.
// The peer is the one that leaves the least advantage.
std::optional<double> Row::advantage() const {
    const bool less_is_better = metric == Metric::mean_time || metric == Metric::p99_round_trip;
    std::optional<double> least;
    for (const Cell& peer : std::span(cells).subspan(1)) {
        const auto ratio =
            less_is_better ? median_ratio(peer, cells.front()) : median_ratio(cells.front(), peer);
        if (ratio && (!least || *ratio < *least)) least = ratio;
    }
    return least;
}

std::optional<double> Comparison::growth(const Row& row, std::size_t provider) const {
    return median_ratio(row.cells[provider], rows.front().cells[provider]);
}

std::optional<Failure> Comparison::failure() const {
    bool measured = false;
    for (const Row& row : rows) {
        const std::optional<Failure>& failure = row.cells.front().failure;
        if (failure && failure->status() != Status::unavailable) return failure;
        measured |= !failure;
    }
    return measured ? std::nullopt : rows.front().cells.front().failure;
}

Comparison compare(ComparisonPlan plan, Placement placement) {
    const bool one_host = placement.one_host();
    apply_defaults(plan, one_host);

    std::vector<Row> rows = plan.growth  ? growth_rows(one_host)
                            : plan.quick ? std::vector{latency(8), message_rate(), bandwidth(MiB)}
                                         : speed_rows(one_host);
    std::vector<Row> limits = plan.limits ? limit_rows(one_host) : std::vector<Row>();

    // Loss has rows and a network of its own; the other rows never see it.
    std::optional<Testbed> lossy;
    if (placement.namespaces && (placement.loss > 0 || !(plan.quick || plan.growth))) {
        if (placement.loss == 0) placement.loss = default_loss;
        add_loss_rows(rows, placement.loss);
        lossy.emplace(placement);
    }
    placement.loss = 0;
    const Testbed clean(placement);

    const std::size_t providers = plan.providers.size();
    for (auto [table, columns] : {std::pair{&rows, providers}, {&limits, 1}})
        for (Row& row : *table) {
            row.job.seconds = plan.seconds;
            row.cells.resize(columns);
        }

    for (unsigned round = 0; round < plan.rounds; ++round) {
        const std::string stage =
            "round " + std::to_string(round + 1) + " of " + std::to_string(plan.rounds) + ": ";
        for (auto first = rows.begin(), last = first; first != rows.end(); first = last) {
            while (last != rows.end() && last->job == first->job && last->lossy == first->lossy) ++last;
            show_progress(stage + first->label);
            for (std::size_t turn = 0; turn < providers; ++turn) {
                const std::size_t column = (round + turn) % providers;  // each gets to go first
                run_once(first->lossy ? *lossy : clean, plan.providers[column], column, {first, last});
            }
        }
        for (Row& limit : limits) {
            show_progress(stage + limit.label);
            run_once(clean, "", 0, {&limit, 1});
        }
    }
    show_progress("");
    return {std::move(plan), std::move(placement), std::move(rows), std::move(limits)};
}

}  // namespace bench
