#include "common/json.hpp"

#include "output.hpp"

namespace srd::info {
namespace {

using tool::Json;
using tool::or_null;
using tool::unless_empty;

Json as_json(const DeviceReport& device) {
    Json entry = {{"kind", device.kind},
                  {"used", device.used},
                  {"reason", device.reason},
                  {"name", unless_empty(device.name)},
                  {"address", unless_empty(device.address)}};
    if (device.efa) {
        entry["packet_size"] = device.efa->packet_size;
        entry["rdma_read"] = device.efa->rdma_read;
        entry["rdma_write"] = device.efa->rdma_write;
    }
    return entry;
}

Json as_json(const SettingReport& it) { return {{"name", it.name}, {"value", it.value}, {"set", it.set}}; }

Json as_json(const MisspeltSetting& it) { return {{"name", it.name}, {"nearest", it.nearest}}; }

Json as_json(const HostCheck& it) {
    return {{"name", it.name},
            {"ok", it.remedy.empty()},
            {"found", it.found},
            {"remedy", unless_empty(it.remedy)}};
}

Json as_json(const StatusInfo& it) {
    return {{"status", static_cast<int>(it.status)}, {"name", it.name},   {"err", it.error},
            {"err_name", error_name(it.error)},      {"cause", it.cause}, {"remedy", it.remedy}};
}

Json as_json(const Assumption& it) {
    return {{"name", it.name},
            {"claim", it.claim},
            {"verdict", name_of(it.verdict)},
            {"found", unless_empty(it.found)}};
}

Json as_json(const PathCheck& it) {
    return {{"server", to_string(it.server)},
            {"interface", unless_empty(it.interface)},
            {"verdict", it.fault.verdict},
            {"fault", unless_empty(it.fault.text)},
            {"round_trip_ns", it.round_trip ? Json(*it.round_trip / 1ns) : Json()},
            {"expected_mtu", or_null(it.expected_mtu)},
            {"mtu", or_null(it.mtu)}};
}

Json as_json(const Place& it) { return to_string(it.gid); }

const auto array_of = [](const auto& elements) {
    Json array = Json::array();
    for (const auto& element : elements) array.push_back(as_json(element));
    return array;
};

}  // namespace

void print_json(const Survey& survey) {
    const EndpointAbilities& abilities = survey.abilities;
    tool::print({{"version", SRD_VERSION},
                 {"libfabric", survey.libfabric},
                 {"provider", survey.provider},
                 {"devices", array_of(survey.devices)},
                 {"abilities",
                  {{"capabilities", abilities.capabilities},
                   {"max_message_size", abilities.max_message_size},
                   {"inject_size", abilities.inject_size},
                   {"transmit_queue_size", abilities.transmit_queue_size},
                   {"remote_data_size", abilities.remote_data_size}}},
                 {"registration", survey.registration},
                 {"settings", array_of(survey.settings)},
                 {"misspelt", array_of(survey.misspelt)},
                 {"checks", array_of(survey.checks)}});
}

void print_json(std::span<const StatusInfo> statuses) {
    tool::print({{"version", SRD_VERSION}, {"statuses", array_of(statuses)}});
}

void print_json(const PathReport& report) {
    Json document = {{"version", SRD_VERSION}};
    document.update(as_json(report.best));
    document["reached_endpoint"] = or_null(report.reached_endpoint);
    document["advice"] = unless_empty(report.doubt);
    document["paths"] = array_of(report.paths);
    tool::print(document);
}

void print_json(const SelfTest& test) {
    Json devices = Json::array();
    for (const auto& [device, assumptions] : test.devices) {
        devices.push_back({{"name", device.name},
                           {"device_id", device.nic.device_id},
                           {"pci_address", device.nic.pci_address},
                           {"firmware", device.nic.firmware},
                           {"bits_per_second", device.nic.bits_per_second},
                           {"packet_size", device.packet_size},
                           {"rdma_read", device.rdma_read},
                           {"rdma_write", device.rdma_write},
                           {"fork_safety", name_of(device.fork_safety)},
                           {"assumptions", array_of(assumptions)}});
    }
    tool::print({{"version", SRD_VERSION},
                 {"kernel", test.kernel},
                 {"instance_type", unless_empty(test.instance_type)},
                 {"devices", devices}});
}

void print_json(const std::vector<Place>& server) {
    tool::print({{"version", SRD_VERSION},
                 {"address", as_json(server.front())},
                 {"addresses", array_of(server)},
                 {"port", server.front().qpn}},
                tool::Layout::one_line);
}

}  // namespace srd::info
