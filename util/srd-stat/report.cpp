#include "report.hpp"

#include <rdma/fi_errno.h>

#include <utility>

#include "base/text.hpp"
#include "device/status.hpp"

namespace srd::watch {
namespace {

// Below these, resends may be no more than probes after a pause.
constexpr double notable_share_resent = 0.01;
constexpr double notable_resends = 10;

// A count starts again when a link or an endpoint is replaced.
double rate_of(std::uint64_t before, std::uint64_t after, double seconds) {
    return share(static_cast<double>(after >= before ? after - before : after), seconds);
}

void find_rates(EndpointReport& report, const rdm::Snapshot& before) {
    const rdm::Snapshot& now = report.now;
    report.seconds = static_cast<double>(now.time_ns - before.time_ns) / 1e9;
    report.polling = now.polls != before.polls;
    for (const auto& [name, value] : now.counters) {
        const auto old = std::ranges::find(before.counters, name, &rdm::Snapshot::Stat::name);
        if (old != before.counters.end() && name != "unexpected_bytes")  // which is a level
            report.per_second[name] = rate_of(old->value, value, report.seconds);
    }
    std::map<std::string_view, fi_srd_peer> old_peers;
    for (const fi_srd_peer& peer : before.peers) old_peers[peer.address] = peer;
    for (const fi_srd_peer& peer : now.peers) {
        const fi_srd_peer& old = old_peers[peer.address];
        report.peers.push_back({peer, rate_of(old.packets_sent, peer.packets_sent, report.seconds),
                                rate_of(old.resends, peer.resends, report.seconds)});
    }
    std::ranges::stable_sort(report.peers, std::greater{}, [](const PeerReport& peer) {
        return std::tuple(peer.resends_per_second, peer.packets_per_second, peer.pending);
    });
}

std::string explain_wait(const fi_srd_pending& entry) {
    const bool incoming = (entry.flags & FI_RECV) || ((entry.flags & FI_RMA) && (entry.flags & FI_READ));
    const std::string subject = concat(entry.flags & FI_ATOMIC ? "an " : "a ", operation_name(entry),
                                       entry.flags & FI_TAGGED ? " with tag " + tag_text(entry) : "",
                                       incoming ? " from " : " to ", peer_name(entry.addr, entry.address),
                                       " has waited ", tool::time_text(entry.age_ns), " or more: ");
    switch (entry.waits_for) {
    case FI_SRD_WAIT_MESSAGE: return subject + "no such message has come";
    case FI_SRD_WAIT_RECEIVE: return subject + "the peer has not received it";
    case FI_SRD_WAIT_CONTACT: return subject + "the peer has never answered; try srd-info --connect";
    case FI_SRD_WAIT_ROOM: return subject + "the link has no room for it";
    case FI_SRD_WAIT_ANSWER: return subject + "the peer has not answered it";
    default: return subject + "its data is still on the way";
    }
}

void find_waits(EndpointReport& report) {
    const auto lasting = [&](const fi_srd_pending& entry) {
        return report.seconds > 0 && static_cast<double>(entry.age_ns) / 1e9 >= report.seconds;
    };
    // Libraries keep receives posted, mostly untagged, which tell nothing while other messages come.
    const bool receiving = report.rate("messages_received") > 0;
    const auto weight = [&](const fi_srd_pending& entry) {
        if (!lasting(entry)) return 0;
        if (entry.waits_for != FI_SRD_WAIT_MESSAGE) return 3;
        return receiving ? 0 : entry.flags & FI_TAGGED ? 2 : 1;
    };
    const auto& pending = report.now.pending.entries;
    const auto worst = std::ranges::max_element(pending, {}, weight);
    if (worst != pending.end() && weight(*worst) > 0)
        report.findings.push_back({"waiting", explain_wait(*worst)});

    const auto& messages = report.now.unexpected.entries;
    if (messages.empty() || !lasting(messages.front())) return;
    const fi_srd_pending& message = messages.front();
    report.findings.push_back(
        {"unmatched",
         concat("a message", message.flags & FI_TAGGED ? " with tag " + tag_text(message) : "", " came from ",
                peer_name(message.addr, message.address), ", and no receive takes it")});
}

void find_slow_peers(EndpointReport& report) {
    const auto lossy = [&](const PeerReport& peer) {
        return peer.resends_per_second * report.seconds >= notable_resends &&
               share(peer.resends_per_second, peer.packets_per_second) >= notable_share_resent;
    };
    if (const auto peer = std::ranges::find_if(report.peers, lossy); peer != report.peers.end()) {
        report.findings.push_back(
            {"loss",
             concat(tool::percent_text(share(peer->resends_per_second, peer->packets_per_second)),
                    " of the packets to ", peer_name(peer->addr, peer->address), " are resent: ",
                    report.rate("faults_injected") > 0 ? "FI_SRD_FAULTS is set"
                                                       : "the network or the peer's socket drops them")});
    }
    const auto full = [](const PeerReport& peer) { return (peer.flags & FI_SRD_PEER_HOLDS_US_BACK) != 0; };
    if (const auto peer = std::ranges::find_if(report.peers, full); peer != report.peers.end()) {
        report.findings.push_back(
            {"held_back", peer_name(peer->addr, peer->address) +
                              " has too many unexpected messages, and holds ours back"});
    }
}

EndpointReport examine(const rdm::Snapshot& before, const rdm::Snapshot& now) {
    EndpointReport report{now};
    find_rates(report, before);
    if (now.counters.empty())
        report.findings.push_back(
            {"busy", "a thread is staying inside a call on it, so its figures are missing"});
    find_waits(report);
    find_slow_peers(report);
    for (const fi_srd_error_count& error : now.errors)
        report.findings.push_back({"errors", concat(error.count, " failed with ", error_text(error))});
    return report;
}

}  // namespace

std::uint64_t EndpointReport::counter(std::string_view name) const {
    const auto found = std::ranges::find(now.counters, name, &rdm::Snapshot::Stat::name);
    return found == now.counters.end() ? 0 : found->value;
}

HostReport compare(const std::vector<Process>& before, const std::vector<Process>& after) {
    std::map<std::pair<pid_t, std::string_view>, const rdm::Snapshot*> earlier;
    for (const Process& process : before) {
        for (const rdm::Snapshot& endpoint : process.endpoints)
            earlier[{process.pid, endpoint.address}] = &endpoint;
    }
    HostReport report;
    for (const Process& process : after) {
        report.push_back({process});
        for (const rdm::Snapshot& now : std::exchange(report.back().process.endpoints, {})) {
            const auto old = earlier.find({process.pid, now.address});
            report.back().endpoints.push_back(examine(old == earlier.end() ? now : *old->second, now));
        }
    }
    return report;
}

const char* operation_name(const fi_srd_pending& entry) {
    if (entry.flags & FI_ATOMIC) return "atomic";
    if (entry.flags & FI_RMA) return entry.flags & FI_READ ? "read" : "write";
    return entry.flags & FI_RECV ? "receive" : "send";
}

const char* wait_name(const fi_srd_pending& entry) {
    switch (entry.waits_for) {
    case FI_SRD_WAIT_MESSAGE: return "message";
    case FI_SRD_WAIT_RECEIVE: return "receive";
    case FI_SRD_WAIT_CONTACT: return "contact";
    case FI_SRD_WAIT_ROOM: return "room";
    case FI_SRD_WAIT_ANSWER: return "answer";
    case FI_SRD_WAIT_DATA: return "data";
    default: return "unknown";
    }
}

std::string peer_name(fi_addr_t addr, std::string_view address) {
    if (addr == FI_ADDR_NOTAVAIL) return address.empty() ? "any peer" : std::string(address);
    return concat("peer ", addr, " (", address.empty() ? "removed" : address, ')');
}

std::string tag_text(const fi_srd_pending& entry) {
    const std::string tag = concat("0x", std::hex, entry.tag);
    return entry.ignore == 0 ? tag : concat(tag, " ignoring 0x", std::hex, entry.ignore);
}

std::string error_text(const fi_srd_error_count& error) {
    if (error.status == 0) return concat("error ", error.err, ": ", fi_strerror(error.err));
    const StatusInfo& info = describe(static_cast<Status>(error.status));
    return concat("status ", error.status, ", ", info.name, ": ", info.cause);
}

}  // namespace srd::watch
