// The report for a terminal: a row for each endpoint, then the findings, then the details.
#include "base/text.hpp"
#include "report.hpp"

namespace srd::watch {
namespace {

using namespace tool;
using Rows = std::vector<Lines>;

constexpr std::size_t few = 4;
constexpr std::size_t indent = 2;

Lines summary(const EndpointReport& endpoint) {
    double packets = 0, resends = 0;
    for (const PeerReport& peer : endpoint.peers) {
        packets += peer.packets_per_second;
        resends += peer.resends_per_second;
    }
    const auto measured = [&](const std::string& text) { return endpoint.seconds > 0 ? text : "-"; };
    const auto& pending = endpoint.now.pending;
    return {measured(endpoint.polling ? "polling" : "away"),
            measured(count_text(endpoint.rate("messages_sent"))),
            measured(count_text(endpoint.rate("messages_received"))),
            measured(count_text(endpoint.rate("rma_reads") + endpoint.rate("rma_writes") +
                                endpoint.rate("atomics"))),
            measured(percent_text(share(resends, packets))),
            size_text(endpoint.counter("unexpected_bytes")),
            concat(endpoint.counter("errors")),
            concat(pending.total),
            pending.entries.empty() ? "-" : time_text(pending.entries.front().age_ns)};
}

void add_summaries(Lines& lines, const HostReport& report) {
    Rows rows{{"PID", "RANK", "COMMAND", "STATE", "SENT/S", "RECV/S", "RMA/S", "RESENT", "UNEXP", "ERRORS",
               "PENDING", "OLDEST"}};
    for (const auto& [process, endpoints] : report) {
        const auto add = [&rows, &process = process](const Lines& figures) {
            rows.push_back(
                {concat(process.pid), process.rank ? concat(*process.rank) : "-", process.command});
            rows.back().insert(rows.back().end(), figures.begin(), figures.end());
        };
        if (!process.problem.empty()) add({"no report"});
        for (const EndpointReport& endpoint : endpoints) add(summary(endpoint));
    }
    add_table(lines, rows);
}

void add_findings(Lines& lines, const HostReport& report) {
    Rows rows;
    for (const auto& [process, endpoints] : report) {
        if (!process.problem.empty()) rows.push_back({concat(process.pid), process.problem});
        for (const EndpointReport& endpoint : endpoints) {
            for (const Finding& finding : endpoint.findings)
                rows.push_back({concat(process.pid), finding.text});
        }
    }
    if (rows.empty()) return;
    lines.insert(lines.end(), {"", "Findings"});
    add_table(lines, rows, indent);
}

// `rows` are a heading and the first of `total` things.
void add_some(Lines& lines, Rows rows, std::size_t total, bool all) {
    if (total == 0) return;
    if (!all) rows.resize(std::min(rows.size(), 1 + few));
    add_table(lines, rows, indent);
    if (total >= rows.size()) add_table(lines, {{concat("and ", total + 1 - rows.size(), " more")}}, indent);
}

void add_details(Lines& lines, const EndpointReport& endpoint, bool all) {
    Rows peers{{"PEER", "DEVICE", "RTT", "PACKETS/S", "RESENT", "WINDOW", "PENDING", "UNEXP"}};
    for (const PeerReport& peer : endpoint.peers) {
        peers.push_back(
            {peer_name(peer.addr, peer.address), peer.device,
             peer.round_trip_ns ? time_text(peer.round_trip_ns) : "-",
             peer.packets_sent ? count_text(peer.packets_per_second) : "-",
             peer.packets_sent ? percent_text(share(peer.resends_per_second, peer.packets_per_second)) : "-",
             peer.congestion_window ? size_text(peer.congestion_window) : "-", concat(peer.pending),
             concat(peer.unexpected)});
    }
    add_some(lines, peers, endpoint.peers.size(), all);

    const auto add_oldest = [&](const char* heading, const rdm::Snapshot::Oldest& oldest, const char* name) {
        Rows rows{{heading, "PEER", "AGE", "WAITS FOR", "LENGTH", "TAG"}};
        for (const fi_srd_pending& entry : oldest.entries) {
            rows.push_back({name ? name : operation_name(entry), peer_name(entry.addr, entry.address),
                            time_text(entry.age_ns), wait_name(entry), size_text(entry.length),
                            entry.flags & FI_TAGGED ? tag_text(entry) : "-"});
        }
        add_some(lines, rows, oldest.total, all);
    };
    add_oldest("PENDING", endpoint.now.pending, nullptr);
    add_oldest("UNEXPECTED", endpoint.now.unexpected, "message");
}

}  // namespace

Lines as_text(const HostReport& report, bool all) {
    Lines lines;
    add_summaries(lines, report);
    add_findings(lines, report);
    for (const auto& [process, endpoints] : report) {
        for (const EndpointReport& endpoint : endpoints) {
            lines.insert(lines.end(),
                         {"", printable(concat("Endpoint ", endpoint.now.address, " of ", process.pid))});
            add_details(lines, endpoint, all);
        }
    }
    return lines;
}

}  // namespace srd::watch
