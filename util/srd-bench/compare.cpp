#include "compare.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "progress.hpp"
#include "rows.hpp"
#include "ucx.hpp"

namespace bench {
namespace {

constexpr double default_loss = 0.01;

void apply_defaults(ComparisonPlan& plan, bool one_host) {
    if (plan.rounds == 0) plan.rounds = plan.quick ? 3 : 5;
    if (plan.seconds == 0) plan.seconds = plan.quick || !plan.sizes.empty() ? 0.1 : 0.2;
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

// The peer that leaves the least advantage, or one that works but has no run to tell by.
const Cell* best_of(std::span<const Cell> peers, const Row& row) {
    for (const Cell& peer : peers)
        if (peer.values.empty() && !peer.failure) return &peer;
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
        while (last != rows.end() && last->job == first->job && last->network == first->network) ++last;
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
    Distances distances;
    const auto probe = [&] {
        if (job.threads == 0) distances.add(testbed.distance_ns());
    };
    try {
        probe();
        const Result result = column < first_ucx
                                  ? testbed.run({name, column < providers ? "" : plan.baseline}, job)
                                  : ucx.run(name, job);
        probe();
        for (Row& row : rows) {
            cell(row).distances.push_back(distances);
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

Row Row::when(Closeness closeness) const {
    Row kept = *this;
    const auto keep_runs = [&](Cell& cell) {
        const std::vector<double> values = std::exchange(cell.values, {});
        const std::vector<Distances> distances = std::exchange(cell.distances, {});
        for (std::size_t run = 0; run < values.size(); ++run) {
            if (distances[run].closeness() != closeness) continue;
            cell.values.push_back(values[run]);
            cell.distances.push_back(distances[run]);
        }
    };
    std::ranges::for_each(kept.cells, keep_runs);
    std::ranges::for_each(kept.ucx, keep_runs);
    if (kept.baseline) keep_runs(*kept.baseline);
    return kept;
}

std::optional<double> Row::distance_ns() const {
    Cell means;
    for (const Distances& run : cells.front().distances)
        if (const auto mean = run.mean_ns()) means.values.push_back(*mean);
    return means.median();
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

Comparison Comparison::when(Closeness closeness) const {
    Comparison kept{plan, placement};
    for (const auto& [all, some] : {std::pair{&rows, &kept.rows}, {&limits, &kept.limits}})
        for (const Row& row : *all)
            if (Row part = row.when(closeness); part.runs() > 0) some->push_back(std::move(part));
    return kept;
}

const Row* Comparison::worst() const {
    const auto advantage = [](const Row& row) { return row.advantage().value_or(HUGE_VAL); };
    const auto found = std::ranges::min_element(rows, {}, advantage);
    return found != rows.end() && found->advantage() ? &*found : nullptr;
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

    const bool full_table = !plan.quick && !plan.growth && plan.sizes.empty();
    if (placement.namespaces && full_table && placement.loss == 0) placement.loss = default_loss;
    std::vector<Row> rows = rows_for(plan, placement);
    std::vector<Row> limits = plan.limits ? limit_rows(one_host) : std::vector<Row>();

    const double loss = std::exchange(placement.loss, 0);
    std::map<Network, Testbed> testbeds;
    testbeds.try_emplace(Network::plain, placement);
    for (const Row& row : rows) {
        JobPlacement own = placement;
        if (row.network == Network::lossy) own.loss = loss;
        if (row.network == Network::jumbo) own.mtu = jumbo_mtu;
        testbeds.try_emplace(row.network, own);
    }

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
                run_once(run, (round + turn) % columns, plan, testbeds.at(row.network), ucx);
        }
    return {std::move(plan), std::move(placement), std::move(rows), std::move(limits)};
}

}  // namespace bench
