#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/ledger.hpp"

namespace efasim {

// A name that --require-traffic takes, and the requests of which one will do.
struct TrafficKind {
    std::string name;
    std::vector<Count> counts;
};
const std::vector<TrafficKind>& traffic_kinds();

struct ReportOptions {
    bool summary = false;
    std::optional<std::string> json_file;
    std::vector<TrafficKind> required_traffic;
    bool strict = false;
    std::vector<std::string> faults;  // as the user wrote each of the configuration's
};

// What a launch did with its devices, and whether that is what the user asked for.
class Report {
public:
    // It opens the file now, so that a mistake in its name costs no run.
    Report(ReportOptions options, const Ledger& ledger);

    bool may_print() const;
    // Once the command has ended. False if a check has failed.
    [[nodiscard]] bool finish(int wait_status) const;

private:
    std::vector<std::string> failed_checks() const;
    std::vector<std::string> summary() const;
    std::string json(int wait_status) const;

    ReportOptions options_;
    const Ledger& ledger_;
    srd::Descriptor json_file_;
};

}  // namespace efasim
