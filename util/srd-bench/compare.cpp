#include "compare.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>

#include "progress.hpp"
#include "ucx.hpp"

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

std::vector<Row> thread_rows(unsigned most) {
    std::vector<Row> rows;
    for (unsigned threads = 1; threads < 2 * most; threads *= 2) {
        Row& row = rows.emplace_back(message_rate());
        row.job.thread_safe = 1;
        row.job.threads = static_cast<std::uint16_t>(std::min(threads, most));
        row.label += ", " + std::to_string(row.job.threads) + (threads == 1 ? " thread" : " threads");
    }
    return rows;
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

std::vector<Row> chosen_rows(const ComparisonPlan& plan, bool one_host) {
    if (plan.growth) return growth_rows(one_host);
    if (plan.threads != 0) return thread_rows(plan.threads);
    if (plan.sizes.empty())
        return plan.quick ? std::vector{latency(8), message_rate(), bandwidth(MiB)} : speed_rows(one_host);
    std::vector<Row> rows;
    for (const auto kind : {latency, bandwidth})
        for (const std::uint64_t size : plan.sizes) rows.push_back(kind(size));
    return rows;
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
            row("Cross-memory copy", Metric::bandwidth, Test::cross_memory, MiB),
            row("Cross-memory copy, half each", Metric::bandwidth, Test::split_cross_memory, MiB)};
}

void apply_defaults(ComparisonPlan& plan, bool one_host) {
    if (plan.rounds == 0) plan.rounds = plan.quick ? 3 : 5;
    if (plan.seconds == 0) plan.seconds = plan.quick || !plan.sizes.empty() ? 0.1 : 0.5;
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

// Ratios are taken within each round, where both saw the same machine, and their median is given.
std::optional<double> advantage_over(const Cell& peer, const Row& row) {
    const bool less_is_better = row.metric == Metric::mean_time || row.metric == Metric::p99_round_trip;
    return less_is_better ? median_ratio(peer, row.cells.front()) : median_ratio(row.cells.front(), peer);
}

// The peer that leaves the least advantage.
const Cell* best_of(std::span<const Cell> peers, const Row& row) {
    const auto best = std::min_element(peers.begin(), peers.end(), [&](const Cell& a, const Cell& b) {
        const auto rank = [&](const Cell& peer) {
            return std::pair(advantage_over(peer, row).value_or(HUGE_VAL), peer.values.empty());
        };
        return rank(a) < rank(b);
    });
    return best == peers.end() ? nullptr : &*best;
}

// Neighbouring rows that report on the same run.
std::vector<std::span<Row>> group_by_run(std::vector<Row>& rows) {
    std::vector<std::span<Row>> groups;
    for (auto first = rows.begin(), last = first; first != rows.end(); first = last) {
        while (last != rows.end() && last->job == first->job && last->lossy == first->lossy) ++last;
        groups.emplace_back(first, last);
    }
    return groups;
}

// Columns are the providers, the baseline and then UCX's settings. One that has failed is not tried again.
void run_once(std::span<Row> rows, std::size_t column, const ComparisonPlan& plan, const Testbed& testbed,
              Ucx& ucx) {
    const Job& job = rows.front().job;
    const std::size_t providers = rows.front().cells.size(),
                      first_ucx = providers + rows.front().baseline.has_value();
    const auto cell = [&](Row& row) -> Cell& {
        if (column < providers) return row.cells[column];
        return column < first_ucx ? *row.baseline : row.ucx[column - first_ucx];
    };
    if (cell(rows.front()).failure) return;
    const std::string name = cell(rows.front()).name;
    try {
        const Result result = column < first_ucx
                                  ? testbed.run({name, column < providers ? "" : plan.baseline}, job)
                                  : ucx.run(name, job);
        for (Row& row : rows) {
            cell(row).values.push_back(value_of(row, result.figures));
            cell(row).resolved_provider = result.provider;
        }
    } catch (const ExitError& failure) {
        if (failure.code() == Exit::usage) throw;
        for (Row& row : rows) cell(row) = {.name = name, .failure = failure};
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

std::optional<double> Row::advantage() const {
    const Cell* peer = best_of(std::span(cells).subspan(1), *this);
    return peer ? advantage_over(*peer, *this) : std::nullopt;
}

std::optional<double> Row::advantage_over_baseline() const {
    return baseline ? advantage_over(*baseline, *this) : std::nullopt;
}

const Cell* Row::best_ucx() const { return best_of(ucx, *this); }

std::optional<double> Row::advantage_over_ucx() const {
    return ucx.empty() ? std::nullopt : advantage_over(*best_ucx(), *this);
}

std::optional<double> Comparison::growth(const Row& row, std::size_t provider) const {
    return median_ratio(row.cells[provider], rows.front().cells[provider]);
}

std::optional<double> Comparison::growth_of_baseline(const Row& row) const {
    return median_ratio(*row.baseline, *rows.front().baseline);
}

std::optional<ExitError> Comparison::failure() const {
    bool measured = false;
    for (const Row& row : rows) {
        const std::optional<ExitError>& failure = row.cells.front().failure;
        if (failure && failure->code() != Exit::unavailable) return failure;
        measured |= !failure;
    }
    return measured ? std::nullopt : rows.front().cells.front().failure;
}

Comparison compare(ComparisonPlan plan, JobPlacement placement, std::optional<bool> show_progress) {
    const bool one_host = placement.one_host();
    apply_defaults(plan, one_host);

    std::vector<Row> rows = chosen_rows(plan, one_host);
    std::vector<Row> limits = plan.limits ? limit_rows(one_host) : std::vector<Row>();

    // Loss has rows and a network of its own; the other rows never see it.
    std::optional<Testbed> lossy;
    const bool full_table = !plan.quick && !plan.growth && plan.sizes.empty();
    if (placement.namespaces && (placement.loss > 0 || full_table)) {
        if (placement.loss == 0) placement.loss = default_loss;
        add_loss_rows(rows, placement.loss);
        lossy.emplace(placement);
    }
    placement.loss = 0;
    const Testbed clean(placement);

    Ucx ucx(plan.ucx, placement);

    for (Row& row : rows) {
        for (const std::string& provider : plan.providers) row.cells.push_back({provider});
        if (!plan.baseline.empty()) row.baseline = {plan.providers.front()};
        if (plan.ucx.empty()) continue;
        for (const std::string& setting : Ucx::settings_for(row.job)) row.ucx.push_back({setting});
    }
    for (Row& limit : limits) limit.cells.resize(1);

    std::vector<std::span<Row>> runs = group_by_run(rows);
    for (Row& limit : limits) runs.emplace_back(&limit, 1);
    Progress progress(show_progress, plan.rounds * runs.size());
    for (unsigned round = 0; round < plan.rounds; ++round)
        for (const std::span<Row> run : runs) {
            for (Row& row : run) row.job.seconds = plan.seconds;
            const Row& row = run.front();
            progress.begin_step("round " + std::to_string(round + 1) + ": " + row.label);
            const std::size_t columns = row.cells.size() + row.baseline.has_value() + row.ucx.size();
            for (std::size_t turn = 0; turn < columns; ++turn)  // each gets to go first
                run_once(run, (round + turn) % columns, plan, row.lossy ? *lossy : clean, ucx);
        }
    return {std::move(plan), std::move(placement), std::move(rows), std::move(limits)};
}

}  // namespace bench
