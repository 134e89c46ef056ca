// What two looks at the same processes show: rates, and the likely causes of trouble.
#pragma once

#include <map>

#include "common/text.hpp"
#include "processes.hpp"

namespace srd::watch {

struct Finding {
    const char* kind;
    std::string text;
};

struct PeerReport : fi_srd_peer {
    double packets_per_second = 0;
    double resends_per_second = 0;
};

struct EndpointReport {
    rdm::Snapshot now;
    double seconds = 0;  // between the looks; 0 if only the second found it
    bool polling = false;
    std::map<std::string, double> per_second;  // of each counter
    std::vector<PeerReport> peers;             // those that lose most first, then the busiest
    std::vector<Finding> findings;

    std::uint64_t counter(std::string_view name) const;
    double rate(const std::string& name) const { return per_second.contains(name) ? per_second.at(name) : 0; }
};

struct ProcessReport {
    Process process;  // without its endpoints
    std::vector<EndpointReport> endpoints;
};

using HostReport = std::vector<ProcessReport>;

HostReport compare(const std::vector<Process>& before, const std::vector<Process>& after);

inline double share(double part, double whole) { return whole > 0 ? part / whole : 0; }

// Words that the text and the JSON share.
const char* operation_name(const fi_srd_pending& entry);
const char* wait_name(const fi_srd_pending& entry);
std::string peer_name(fi_addr_t addr, std::string_view address);
std::string tag_text(const fi_srd_pending& entry);
std::string error_text(const fi_srd_error_count& error);

// Unless `all`, only the first few peers and operations of each endpoint.
tool::Lines as_text(const HostReport& report, bool all);
void print_json(const HostReport& report, bool one_line);

}  // namespace srd::watch
