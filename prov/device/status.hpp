// How a device's work ends. The numbers are EFA's, and reach the program as prov_errno.
#pragma once

#include <rdma/fi_ext_srd.h>

#include <cstdint>
#include <span>

namespace srd {

enum class Status : std::uint16_t {
    ok = FI_SRD_STATUS_OK,
    flushed = FI_SRD_STATUS_FLUSHED,
    internal_error = FI_SRD_STATUS_INTERNAL_ERROR,
    unsupported = FI_SRD_STATUS_UNSUPPORTED_OP,
    invalid_ah = FI_SRD_STATUS_INVALID_AH,
    local_access = FI_SRD_STATUS_LOCAL_ACCESS,
    local_length = FI_SRD_STATUS_LOCAL_LENGTH,
    remote_access = FI_SRD_STATUS_REMOTE_ACCESS,
    remote_abort = FI_SRD_STATUS_REMOTE_ABORT,
    no_destination = FI_SRD_STATUS_NO_DESTINATION,
    receiver_not_ready = FI_SRD_STATUS_RECEIVER_NOT_READY,
    remote_length = FI_SRD_STATUS_REMOTE_LENGTH,
    bad_response = FI_SRD_STATUS_BAD_RESPONSE,
    unresponsive = FI_SRD_STATUS_UNRESPONSIVE,
    unknown_peer = FI_SRD_STATUS_UNKNOWN_PEER,
    unreachable = FI_SRD_STATUS_UNREACHABLE,
    feature_mismatch = FI_SRD_STATUS_FEATURE_MISMATCH,
    wrong_job_key = FI_SRD_STATUS_WRONG_JOB_KEY,
    atomic_blocked = FI_SRD_STATUS_ATOMIC_BLOCKED,
};

// What to report when a peer ends a link for this reason.
constexpr Status status_from_peer(Status reason) {
    const bool telling = reason == Status::no_destination || reason == Status::feature_mismatch ||
                         reason == Status::wrong_job_key;
    return telling ? reason : Status::remote_abort;
}

struct StatusInfo {
    Status status;
    int error;  // fi_cq_err_entry.err
    const char* name;
    const char* cause;
    const char* remedy;
};

std::span<const StatusInfo> status_table();

// A number that is not in the table gives FI_EOTHER.
const StatusInfo& describe(Status status);

}  // namespace srd
