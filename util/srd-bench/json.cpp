#include "common/json.hpp"

#include "report.hpp"

namespace bench {
namespace {

using tool::Json, tool::or_null, tool::print;

Json describe(const JobPlacement& placement) {
    return {{"version", SRD_VERSION},
            {"libfabric", libfabric_version()},
            {"placement", placement.description()},
            {"cpus", placement.cpus}};
}

Json describe(const Job& job) {
    return {{"test", name_of(job.test)},      {"size", job.size},
            {"seconds", job.seconds},         {"thread_safe", job.thread_safe != 0},
            {"posted_tags", job.posted_tags}, {"idle_peers", job.idle_peers},
            {"cold", job.cold_bytes != 0},    {"mapped_heap", job.mapped_heap != 0}};
}

Json describe(const Row& row) {
    Json entry = {{"label", row.label}, {"unit", unit_of(row.metric)}};
    entry.update(describe(row.job));
    if (row.job.threads != 0) entry["threads"] = row.job.threads;
    return entry;
}

Json describe(const Cell& cell) {
    Json entry = {{"median", or_null(cell.median())}, {"rounds", cell.values}};
    for (const Distances& run : cell.distances) entry["distances_ns"].push_back(or_null(run.mean_ns()));
    if (!cell.resolved_provider.empty()) entry["ran_as"] = cell.resolved_provider;
    if (cell.failure) entry["reason"] = cell.failure->what();
    return entry;
}

Json figures_of(const Comparison& comparison) {
    Json document = Json::object();
    const bool grows = comparison.shows_growth();
    for (const Row& row : comparison.rows) {
        Json entry = describe(row);
        for (std::size_t i = 0; i < row.cells.size(); ++i) {
            Json cell = {{"provider", comparison.plan.providers[i]}};
            cell.update(describe(row.cells[i]));
            if (grows) cell["growth"] = or_null(comparison.growth(row, i));
            entry["providers"].push_back(cell);
        }
        entry["advantage"] = or_null(row.advantage());
        if (row.baseline) {
            entry["baseline"] = describe(*row.baseline);
            if (grows) entry["baseline"]["growth"] = or_null(comparison.growth_of_baseline(row));
            entry["advantage_over_baseline"] = or_null(row.advantage_over_baseline());
        }
        for (const Cell& setting : row.ucx) {
            Json cell = {{"setting", setting.name}};
            cell.update(describe(setting));
            entry["ucx"].push_back(cell);
        }
        if (!row.ucx.empty()) entry["advantage_over_ucx"] = or_null(row.advantage_over_ucx());
        document["rows"].push_back(entry);
    }
    for (const Row& row : comparison.limits) {
        Json entry = describe(row);
        entry.update(describe(row.cells.front()));
        document["limits"].push_back(entry);
    }
    if (const Row* worst = grows ? nullptr : comparison.worst())
        document["worst"] = {{"label", worst->label}, {"advantage", or_null(worst->advantage())}};
    return document;
}

}  // namespace

void print_json(std::span<const Measurement> sweep, const JobPlacement& placement) {
    Json document = describe(placement);
    for (const auto& [job, result] : sweep) {
        Json entry = describe(job);
        entry["provider"] = result.provider;
        entry["operations"] = result.figures.operations;
        if (is_round_trip(job.test)) {
            entry["mean_us"] = result.figures.mean_us;
            entry["p50_us"] = result.figures.p50_us;
            entry["p99_us"] = result.figures.p99_us;
        } else {
            entry["million_per_second"] = result.figures.million_per_second();
            entry["gigabytes_per_second"] = result.figures.gigabytes_per_second(job.size);
        }
        document["results"].push_back(entry);
    }
    print(document);
}

void print_json(const Comparison& comparison) {
    Json document = describe(comparison.placement);
    document.update(figures_of(comparison));
    if (!comparison.shows_growth())
        for (const Closeness closeness : {Closeness::near, Closeness::far})
            document[name_of(closeness)] = figures_of(comparison.when(closeness));
    print(document);
}

void print_json(const RegistrationReport& report) {
    Json document = {{"version", SRD_VERSION}, {"strategy", report.strategy}};
    for (const RegistrationRow& row : report.rows) {
        Json entry = {{"mapping", row.mapping},
                      {"size", row.size},
                      {"huge_bytes", row.huge_bytes},
                      {"pinned", row.pinned},
                      {"vm_pin_bytes", row.vm_pin_bytes},
                      {"register_us", or_null(row.register_us)},
                      {"release_us", or_null(row.release_us)},
                      {"miss_us", or_null(row.miss_us)},
                      {"hit_us", or_null(row.hit_us)}};
        if (!row.note.empty()) entry["reason"] = row.note;
        document["results"].push_back(entry);
    }
    print(document);
}

}  // namespace bench
