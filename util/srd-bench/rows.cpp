#include "rows.hpp"

#include <algorithm>
#include <cstring>
#include <sstream>

namespace bench {
namespace {

Row row(const std::string& name, Metric metric, Test test, std::uint64_t size) {
    return {name + ", " + format_size(size), metric, Job{.test = test, .size = size}};
}

Row latency(std::uint64_t size) { return row("Latency", Metric::mean_time, Test::latency, size); }
Row message_rate() { return row("Message rate", Metric::rate, Test::rate, 8); }
Row bandwidth(std::uint64_t size) { return row("Bandwidth", Metric::bandwidth, Test::bandwidth, size); }
Row write() { return row("Write", Metric::bandwidth, Test::write, MiB); }
Row read() { return row("Read", Metric::bandwidth, Test::read, MiB); }
Row write_latency() { return row("Write latency", Metric::mean_time, Test::write_latency, 8); }
Row fetch_add() { return {"Fetch-add round trip", Metric::mean_time, Job{.test = Test::fetch_add}}; }

Row cold(Row row) {
    if (row.job.cold_bytes == 0 && can_run_cold(row.job.test)) {
        row.label += ", cold";
        row.job.cold_bytes = cold_buffer_size();
    }
    return row;
}

Row on_heap(Row row) {
    row.label += ", mapped heap";
    row.job.mapped_heap = 1;
    return row;
}

Row jumbo(Row row) {
    row.label += ", MTU " + std::to_string(jumbo_mtu);
    row.network = Network::jumbo;
    return row;
}

Row lossy(Row row, double loss) {
    std::ostringstream label;
    label << loss * 100 << "% loss: " << row.label;
    row.label = label.str();
    row.network = Network::lossy;
    return row;
}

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

std::vector<Row> one_host_rows() {
    return {latency(8),
            latency(KiB),
            latency(4 * KiB),
            latency(16 * KiB),
            latency(64 * KiB),
            latency(MiB),
            message_rate(),
            bandwidth(16 * KiB),
            bandwidth(64 * KiB),
            bandwidth(128 * KiB),
            bandwidth(MiB),
            write(),
            read(),
            cold(bandwidth(4 * KiB)),
            cold(bandwidth(64 * KiB)),
            cold(bandwidth(MiB)),
            row("Write rate", Metric::rate, Test::write, 8),
            write_latency(),
            fetch_add(),
            on_heap(write_latency()),
            on_heap(fetch_add())};
}

std::vector<Row> network_rows(const JobPlacement& placement) {
    std::vector rows{latency(8),     latency(4 * KiB),    latency(64 * KiB), latency(MiB),
                     message_rate(), bandwidth(64 * KiB), bandwidth(MiB),    write(),
                     read(),         cold(bandwidth(MiB))};
    if (placement.namespaces && placement.mtu != jumbo_mtu)
        rows.insert(rows.end(), {jumbo(bandwidth(64 * KiB)), jumbo(bandwidth(MiB))});
    return rows;
}

std::vector<Row> usual_rows(const ComparisonPlan& plan, const JobPlacement& placement) {
    if (plan.growth) return growth_rows(placement.one_host());
    if (plan.threads != 0) return thread_rows(plan.threads);
    if (plan.sizes.empty() && plan.quick) return {latency(8), message_rate(), bandwidth(MiB)};
    if (plan.sizes.empty()) return placement.one_host() ? one_host_rows() : network_rows(placement);
    std::vector<Row> rows;
    for (const auto kind : {latency, bandwidth})
        for (const std::uint64_t size : plan.sizes) rows.push_back(kind(size));
    return rows;
}

}  // namespace

std::vector<Row> rows_for(const ComparisonPlan& plan, const JobPlacement& placement) {
    std::vector<Row> rows = usual_rows(plan, placement);
    if (plan.cold) {
        std::erase_if(rows, [](const Row& row) { return row.job.cold_bytes != 0; });
        std::ranges::transform(rows, rows.begin(), cold);
    }
    if (const double loss = placement.loss; loss > 0)
        rows.insert(rows.end(), {lossy(row("mean latency", Metric::mean_time, Test::latency, 8), loss),
                                 lossy(row("p99 round trip", Metric::p99_round_trip, Test::latency, 8), loss),
                                 lossy(row("bandwidth", Metric::bandwidth, Test::bandwidth, MiB), loss)});
    if (plan.only.empty()) return rows;

    for (const std::string& words : plan.only) {
        const auto has_them = [&](const Row& row) { return strcasestr(row.label.c_str(), words.c_str()); };
        if (std::ranges::none_of(rows, has_them))
            throw ExitError(Exit::usage, "--only: no row's name has '" + words + "' in it");
    }
    std::erase_if(rows, [&](const Row& row) {
        return std::ranges::none_of(plan.only, [&](const std::string& words) {
            return strcasestr(row.label.c_str(), words.c_str());
        });
    });
    return rows;
}

std::vector<Row> limit_rows(bool one_host) {
    const auto stream = [](const char* name, Test test, std::uint64_t size) {
        return row(name, Metric::bandwidth, test, size);
    };
    const auto udp_latency = [](std::uint64_t size) {
        return row("Raw UDP latency", Metric::mean_time, Test::udp_latency, size);
    };
    if (!one_host)
        return {udp_latency(8), udp_latency(4 * KiB), udp_latency(64 * KiB),
                stream("Raw UDP with GSO and GRO", Test::udp_bandwidth, MiB),
                stream("Raw TCP", Test::tcp_bandwidth, MiB)};
    return {row("Cache-line latency", Metric::mean_time, Test::cache_line, 8),
            row("Messages through a ring", Metric::rate, Test::line_stream, 8),
            stream("Copy through a ring", Test::ring, 64 * KiB),
            stream("Copy through a ring", Test::ring, MiB),
            cold(stream("Copy through a ring", Test::ring, MiB)),
            stream("Cross-memory copy", Test::cross_memory, MiB),
            stream("Cross-memory copy, half each", Test::split_cross_memory, MiB)};
}

}  // namespace bench
