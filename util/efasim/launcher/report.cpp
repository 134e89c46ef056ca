#include "report.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include "common/failure.hpp"
#include "common/json.hpp"
#include "common/text.hpp"
#include "host/names.hpp"

namespace efasim {

using srd::concat;

const std::vector<TrafficKind>& traffic_kinds() {
    using enum Count;
    static const std::vector<TrafficKind> kinds{{"any", {sends, datagrams, reads, writes}},
                                                {"send", {sends}},
                                                {"datagram", {datagrams}},
                                                {"read", {reads}},
                                                {"write", {writes}},
                                                {"rdma", {reads, writes}}};
    return kinds;
}

Report::Report(ReportOptions options, const Ledger& ledger) : options_(std::move(options)), ledger_(ledger) {
    if (!options_.json_file) return;
    const char* const name = options_.json_file->c_str();
    const int file = options_.json_file == "-" ? ::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                                               : ::open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    json_file_ = srd::Descriptor(srd::checked(file, concat("--json ", name).c_str()));
}

bool Report::may_print() const {
    return options_.summary || options_.json_file || options_.strict || !options_.required_traffic.empty() ||
           !options_.faults.empty();
}

std::vector<std::string> Report::failed_checks() const {
    std::vector<std::string> failed;
    for (std::size_t fault = 0; fault < options_.faults.size(); ++fault) {
        if (ledger_.strikes_of(fault) == 0)
            failed.push_back(concat("the fault ", options_.faults[fault], " never fired"));
    }
    for (const auto& [name, counts] : options_.required_traffic) {
        if (std::ranges::any_of(counts, [&](Count count) { return ledger_.total(count) > 0; })) continue;
        failed.push_back(concat("--require-traffic: the device carried no ", name == "any" ? "traffic" : name,
                                ledger_.total(Count::commands) == 0 ? ", and no process opened it" : ""));
    }
    if (const std::uint64_t misuses = ledger_.total(Count::misuses); options_.strict && misuses > 0)
        failed.push_back(
            concat("--strict: the device was misused ", misuses, misuses == 1 ? " time" : " times"));
    return failed;
}

std::vector<std::string> Report::summary() const {
    using enum Count;
    const auto row = [&](const char* name, Count count, std::optional<Count> bytes = {}) {
        return tool::Lines{name, concat(ledger_.total(count)),
                           bytes ? tool::size_text(ledger_.total(*bytes)) : ""};
    };
    std::vector<tool::Lines> rows{row("sends", sends, send_bytes),
                                  row("datagrams", datagrams, datagram_bytes),
                                  row("RDMA reads", reads, read_bytes),
                                  row("RDMA writes", writes, write_bytes),
                                  row("receives", receives, receive_bytes),
                                  row("receiver not ready", not_ready),
                                  row("other failures", failures),
                                  row("misuses", misuses),
                                  row("verbs commands", commands),
                                  row("registrations", registrations),
                                  row("doorbells", doorbells),
                                  row("packets", packets)};
    for (std::size_t fault = 0; fault < options_.faults.size(); ++fault)
        rows.push_back({"fault " + options_.faults[fault], concat(ledger_.strikes_of(fault).load())});
    const Config& config = ledger_.config();
    tool::Lines lines{concat("summary of ", config.hosts, ' ', config.profile().name,
                             config.hosts == 1 ? " host" : " hosts")};
    tool::add_table(lines, std::move(rows), 2);
    return lines;
}

std::string Report::json(int wait_status) const {
    const Config& config = ledger_.config();
    const auto with_counts = [&](tool::Json object, auto... place) {
        for (std::size_t index = 0; index < count_names.size(); ++index)
            object[std::string(count_names[index])] = ledger_.total(static_cast<Count>(index), place...);
        return object;
    };
    tool::Json devices = tool::Json::array(), faults = tool::Json::array();
    for (unsigned host = 0; host < config.hosts; ++host) {
        for (unsigned device = 0; device < config.devices; ++device) {
            const tool::Json place{{"host", concat(host_prefix, host)},
                                   {"name", config.profile().name_of(device)}};
            devices.push_back(with_counts(place, host, device));
        }
    }
    for (std::size_t fault = 0; fault < options_.faults.size(); ++fault)
        faults.push_back({{"fault", options_.faults[fault]}, {"strikes", ledger_.strikes_of(fault).load()}});
    const tool::Json document{
        {"profile", config.profile().name},
        {"exit_status", WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status)},
        {"failed_checks", failed_checks()},
        {"faults", faults},
        {"totals", with_counts(tool::Json::object())},
        {"devices", devices}};
    return document.dump(2) + '\n';
}

bool Report::finish(int wait_status) const {
    const std::vector<std::string> failed = failed_checks();
    if (options_.summary) {
        for (const std::string& line : summary()) tool::complain("efasim", line);
    }
    for (const std::string& line : failed) tool::complain("efasim", line);
    if (json_file_) {
        const std::string text = json(wait_status);
        for (std::string_view rest = text; !rest.empty();)
            rest.remove_prefix(
                srd::checked(::write(json_file_.get(), rest.data(), rest.size()), "writing --json's file"));
    }
    return failed.empty();
}

}  // namespace efasim
