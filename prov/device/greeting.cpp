#include "device/greeting.hpp"

#include "base/log.hpp"

namespace srd {

void Greeter::report_refusal(const Greeting& hello, Status status) {
    const Place peer = hello.sender.place();
    if (status == Status::feature_mismatch)
        return report_versions(peer, format_version_, hello.protocol_version);
    if (context_.stats.wrong_job_keys++ == 0) log::warn("refused ", peer, ": it does not have our job key");
}

void Greeter::report_versions(const Place& peer, unsigned format_version,
                              std::uint32_t protocol_version) try {
    const bool same_format = format_version == format_version_;
    const std::uint32_t theirs = same_format ? protocol_version : format_version;
    const std::uint32_t ours = same_format ? context_.protocol_version : format_version_;
    if (theirs == ours || reported_versions_) return;
    if (same_format && (theirs ^ ours) == connected_protocol) {
        log::tell_user(concat("srd: of us and the peer at ", peer, ", only one is of the type FI_EP_MSG"));
    } else {
        log::tell_user(concat("srd: the peer at ", peer, " has version ", theirs, " of the ",
                              same_format ? "protocol" : concat(device_, " format"), " and we have version ",
                              ours, "; use the same srd release on both sides"));
    }
    reported_versions_ = true;
} catch (const std::bad_alloc&) {
    return;  // the status still says it
}

}  // namespace srd
