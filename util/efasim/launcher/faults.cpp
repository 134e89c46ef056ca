#include "faults.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "device/status.hpp"
#include "host/names.hpp"

namespace efasim {
namespace {

namespace parse = srd::parse;

[[noreturn]] void reject(std::string_view text, const auto&... expected) {
    throw std::invalid_argument(srd::concat('\'', text, "' is not ", expected...));
}

std::string plain_name(std::string_view text) {
    std::string name = parse::lowercase(text);
    std::ranges::replace(name, '_', '-');
    return name;
}

Fault fault_named(std::string_view text) {
    const std::string name = plain_name(text);
    if (name == "link-down") return {.kind = Fault::Kind::link_down};
    if (name == "removal") return {.kind = Fault::Kind::removal};
    if (const std::uint64_t number = parse::integer(name).value_or(0); number >= 1 && number <= UINT8_MAX)
        return {.status = static_cast<std::uint8_t>(number)};
    std::string names;
    for (const srd::StatusInfo& row : srd::status_table()) {
        // Those after it are srd's own.
        if (row.status == srd::Status::ok || row.status > srd::Status::feature_mismatch) continue;
        if (name == plain_name(row.name)) return {.status = static_cast<std::uint8_t>(row.status)};
        names += ", " + plain_name(row.name);
    }
    reject(text, "a fault: link-down, removal, a status from 1 to 255", names);
}

std::uint8_t operations_named(std::string_view text) {
    const std::string name = plain_name(text);
    if (name == "send") return Fault::sends;
    if (name == "read") return Fault::reads;
    if (name == "write") return Fault::writes;
    if (name == "rdma") return Fault::reads | Fault::writes;
    reject(text, "an operation: send, read, write or rdma");
}

void add_condition(Fault& fault, std::string_view text, unsigned hosts) {
    const auto [key, given] = parse::split(text, '=');
    const std::string name = plain_name(key);
    const std::string_view value = given.value_or("");
    if (name == "at") {
        fault.at = parse::integer(value).value_or(0);
        if (fault.at == 0) reject(value, "a request's number, counted from 1");
    } else if (name == "rate") {
        fault.rate = parse::probability(value).value_or(0);
        if (fault.rate == 0) reject(value, "a probability above 0, such as 5%, 100% or 0.05");
    } else if (name == "op") {
        fault.operations = operations_named(value);
    } else if (name == "host" || name == "peer") {
        const unsigned host = host_number(value).value_or(hosts);
        if (host >= hosts)
            reject(value, "a host of this launch, which has host0 to host", hosts - 1, " (see --hosts)");
        (name == "host" ? fault.host : fault.peer) = host;
    } else if (name == "for") {
        if (fault.kind != Fault::Kind::link_down) reject(text, "a condition of any fault but link-down");
        fault.duration = parse::duration(value);
        if (fault.duration <= srd::Duration::zero()) reject(value, "a time such as 200ms or 2s");
    } else {
        reject(text, "a condition: at=N, rate=P, op=KIND, host=HOST, peer=HOST or for=TIME");
    }
}

}  // namespace

Fault parse_fault(std::string_view text, unsigned hosts) {
    auto parts = parse::split(text, ',');
    Fault fault = fault_named(parts.first);
    while (parts.second) {
        parts = parse::split(*parts.second, ',');
        add_condition(fault, parts.first, hosts);
    }
    return fault;
}

Fault parse_forced_status(std::string_view text) {
    const auto [status_text, rest] = parse::split(text, '@');
    const auto [request_text, scope] = parse::split(rest.value_or(""), ':');
    const std::uint64_t status = parse::integer(status_text).value_or(0);
    Fault fault{.status = static_cast<std::uint8_t>(status),
                .at = parse::integer(request_text).value_or(0),
                .per_queue_pair = true};
    if (status < 1 || status > UINT8_MAX || fault.at < 1 ||
        parse::lowercase(scope.value_or("rdma")) != "rdma")
        reject(text, "S@N or S@N:rdma, with a status from 1 to 255 and a request counted from 1");
    if (scope) fault.operations = operations_named(*scope);
    return fault;
}

}  // namespace efasim
