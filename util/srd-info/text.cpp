#include "common/text.hpp"

#include <rdma/fi_errno.h>

#include <climits>
#include <iostream>
#include <map>

#include "output.hpp"

namespace srd::info {
namespace {

using tool::Lines;
using tool::size_text;
using Rows = std::vector<Lines>;

void print_rows(const Rows& rows, std::size_t indent) {
    Lines lines;
    tool::add_table(lines, rows, indent);
    for (const std::string& line : lines) std::cout << line << '\n';
}

void print_section(const char* title, const Rows& rows) {
    std::cout << '\n' << title << '\n';
    print_rows(rows, 2);
}

std::string abilities_of(const efa::DeviceInfo& device) {
    const char* const rdma = device.rdma_write ? "read and write" : device.rdma_read ? "read" : "none";
    return concat("packets of ", device.packet_size, " B, RDMA: ", rdma,
                  device.fork_safety == efa::ForkSafety::none
                      ? ", since a fork would corrupt it on this kernel; see RDMAV_FORK_SAFE in the manual"
                      : "");
}

Rows ability_rows(const Survey& survey) {
    const EndpointAbilities& abilities = survey.abilities;
    Rows rows{{"capabilities", ""}};
    for (const std::string& name : abilities.capabilities) {
        if (rows.back()[1].size() + name.size() > 76) rows.push_back({"", ""});
        rows.back()[1] += name + ' ';
    }
    rows.push_back({"messages", concat(abilities.max_message_size >= SSIZE_MAX
                                           ? "of any size"
                                           : "up to " + size_text(abilities.max_message_size),
                                       ", injected up to ", size_text(abilities.inject_size), ", with ",
                                       size_text(abilities.remote_data_size), " of remote data")});
    rows.push_back({"backlog", concat(abilities.transmit_queue_size, " operations for each peer")});
    for (const DeviceReport& device : survey.devices) {
        if (device.efa) rows.push_back({device.name, abilities_of(*device.efa)});
    }
    rows.push_back({"registration", survey.registration});
    return rows;
}

}  // namespace

const char* name_of(Assumption::Verdict verdict) {
    return std::array{"holds", "broken", "untried"}.at(static_cast<std::size_t>(verdict));
}

const char* name_of(efa::ForkSafety safety) {
    return std::array{"kernel", "withheld pages", "none"}.at(static_cast<std::size_t>(safety));
}

std::string error_name(int error) {
    static const std::map<int, const char*> names{
#define NAMED(code) {code, #code}
        NAMED(FI_SUCCESS),      NAMED(FI_EACCES),       NAMED(FI_EBUSY),     NAMED(FI_ECANCELED),
        NAMED(FI_ECONNABORTED), NAMED(FI_EHOSTUNREACH), NAMED(FI_EINVAL),    NAMED(FI_EMSGSIZE),
        NAMED(FI_ENORX),        NAMED(FI_ENOTCONN),     NAMED(FI_EREMOTEIO),
#undef NAMED
    };
    return names.contains(error) ? names.at(error) : "FI_EOTHER";
}

void print_text(const Survey& survey) {
    print_rows({{"srd " SRD_VERSION " on libfabric " + survey.libfabric + ", from " + survey.provider}}, 0);

    Rows devices, settings, checks;
    for (const DeviceReport& device : survey.devices)
        devices.push_back({device.kind, device.used ? "used" : "unused", device.name + ' ' + device.address,
                           device.reason});
    print_section("Devices", devices);
    print_section("Abilities", ability_rows(survey));

    for (const SettingReport& setting : survey.settings)
        settings.push_back({setting.name, setting.set ? "set" : "default", setting.value});
    for (const auto& [name, nearest] : survey.misspelt)
        settings.push_back({name, "ignored", "it is not a setting; the nearest is " + nearest});
    print_section("Settings", settings);

    for (const HostCheck& check : survey.checks) {
        checks.push_back({check.name, check.remedy.empty() ? "ok" : "advice", check.found});
        if (!check.remedy.empty()) checks.push_back({"", "", "remedy: " + check.remedy});
    }
    print_section("Host", checks);
}

void print_text(std::span<const StatusInfo> statuses) {
    for (const StatusInfo& status : statuses) {
        std::cout << static_cast<int>(status.status) << ' ' << status.name << '\n';
        print_rows({{"cause", status.cause}, {"remedy", status.remedy}, {"err", error_name(status.error)}},
                   2);
    }
}

void print_text(const PathReport& report) {
    Rows paths{{"PATH", "FROM", "RESULT", "RTT", "MTU"}}, rows;
    for (const PathCheck& path : report.paths) {
        paths.push_back({to_string(path.server.gid), path.interface,
                         path.fault.text.empty() ? "passes" : path.fault.verdict,
                         path.round_trip ? tool::time_text(*path.round_trip / 1ns) : "",
                         path.mtu ? concat(*path.mtu) : "", path.fault.text});
    }
    print_rows(paths, 0);
    const PathCheck& best = report.best;
    if (best.round_trip)
        rows.push_back({"port", "ok",
                        to_string(best.server) + " answers in " + tool::time_text(*best.round_trip / 1ns)});
    if (best.mtu && best.mtu == best.expected_mtu)
        rows.push_back({"mtu", "ok", concat("packets of ", *best.mtu, " bytes pass both ways")});
    if (report.reached_endpoint) {
        rows.push_back(
            {"srd", report.doubt.empty() ? "ok" : "advice", "a message reached " + *report.reached_endpoint});
        if (!report.doubt.empty())
            rows.push_back({"", "", "but " + report.doubt + "; export FI_PROVIDER=srd"});
    }
    if (!rows.empty()) std::cout << '\n';
    print_rows(rows, 0);
}

void print_text(const SelfTest& test) {
    print_rows({{"srd " SRD_VERSION " on Linux " + test.kernel, test.instance_type}}, 0);
    for (const auto& [device, assumptions] : test.devices) {
        const NicDetails& nic = device.nic;
        std::cout << '\n';
        print_rows({{concat(device.name, ": ", nic.device_id, " at ", nic.pci_address, ", ",
                            nic.bits_per_second / 1'000'000'000, " Gb/s, firmware ", nic.firmware)},
                    {concat(abilities_of(device), "; fork safety: ", name_of(device.fork_safety))}},
                   0);
        Rows rows;
        for (const Assumption& it : assumptions) {
            rows.push_back({it.name, name_of(it.verdict), it.claim});
            if (!it.found.empty()) rows.push_back({"", "", "but " + it.found});
        }
        print_rows(rows, 2);
    }
}

void print_text(const std::vector<Place>& server) {
    std::cout << "Serving until interrupted. On the other host, run: srd-info --connect ";
    for (const Place& place : server)
        std::cout << (&place == server.data() ? "" : ",") << to_string(place.gid);
    std::cout << " --port " << server.front().qpn << '\n';
}

}  // namespace srd::info
