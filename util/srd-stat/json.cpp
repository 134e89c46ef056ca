#include "common/json.hpp"

#include "base/text.hpp"
#include "device/status.hpp"
#include "report.hpp"

namespace srd::watch {
namespace {

using tool::Json;
using tool::unless_empty;

Json index_of(fi_addr_t addr) { return addr == FI_ADDR_NOTAVAIL ? Json() : Json(addr); }
Json if_known(std::uint64_t figure) { return figure == 0 ? Json() : Json(figure); }

Json as_json(const EndpointReport& endpoint);

Json as_json(const Finding& finding) { return {{"kind", finding.kind}, {"text", finding.text}}; }

Json as_json(const PeerReport& peer) {
    return {{"peer", index_of(peer.addr)},
            {"address", std::string(peer.address)},
            {"device", std::string(peer.device)},
            {"round_trip_ns", if_known(peer.round_trip_ns)},
            {"packets_sent", peer.packets_sent},
            {"resends", peer.resends},
            {"packets_per_second", peer.packets_per_second},
            {"resends_per_second", peer.resends_per_second},
            {"congestion_window", if_known(peer.congestion_window)},
            {"silence_ns", peer.silence_ns},
            {"held_back", (peer.flags & FI_SRD_PEER_HELD_BACK) != 0},
            {"holds_us_back", (peer.flags & FI_SRD_PEER_HOLDS_US_BACK) != 0},
            {"pending", peer.pending},
            {"unexpected", peer.unexpected}};
}

Json as_json(const fi_srd_error_count& error) {
    return {{"err", error.err},
            {"status", error.status},
            {"name", describe(static_cast<Status>(error.status)).name},
            {"count", error.count}};
}

Json as_json(const fi_srd_pending& entry) {
    // As text, since many readers of JSON keep only 53 bits of a number.
    const auto bits = [&](std::uint64_t value) {
        return entry.flags & FI_TAGGED ? Json(concat("0x", std::hex, value)) : Json();
    };
    return {{"operation", operation_name(entry)},
            {"peer", index_of(entry.addr)},
            {"address", unless_empty(entry.address)},
            {"tag", bits(entry.tag)},
            {"ignore", bits(entry.ignore)},
            {"length", entry.length},
            {"age_ns", entry.age_ns},
            {"waits_for", wait_name(entry)}};
}

Json array_of(const auto& elements) {
    Json array = Json::array();
    for (const auto& element : elements) array.push_back(as_json(element));
    return array;
}

Json as_json(const rdm::Snapshot::Oldest& oldest) {
    return {{"count", oldest.total}, {"oldest", array_of(oldest.entries)}};
}

Json as_json(const EndpointReport& endpoint) {
    Json counters = Json::object();
    for (const auto& [name, value] : endpoint.now.counters) counters[name] = value;
    return {{"address", endpoint.now.address},
            {"seconds", endpoint.seconds},
            {"polling", endpoint.polling},
            {"findings", array_of(endpoint.findings)},
            {"counters", counters},
            {"per_second", endpoint.per_second},
            {"peers", array_of(endpoint.peers)},
            {"errors", array_of(endpoint.now.errors)},
            {"pending", as_json(endpoint.now.pending)},
            {"unexpected", as_json(endpoint.now.unexpected)}};
}

}  // namespace

void print_json(const HostReport& report, bool one_line) {
    Json processes = Json::array();
    for (const auto& [process, endpoints] : report) {
        processes.push_back({{"pid", process.pid},
                             {"command", unless_empty(process.command)},
                             {"rank", tool::or_null(process.rank)},
                             {"problem", unless_empty(process.problem)},
                             {"endpoints", array_of(endpoints)}});
    }
    tool::print({{"version", SRD_VERSION}, {"processes", processes}},
                one_line ? tool::Layout::one_line : tool::Layout::indented);
}

}  // namespace srd::watch
