#include "device/status.hpp"

#include <rdma/fi_errno.h>

namespace srd {
namespace {

constexpr StatusInfo table[] = {
    {Status::ok, 0, "OK", "the device reported no fault", "see the entry's err field"},
    {Status::flushed, FI_ECANCELED, "FLUSHED", "the queue pair was closed or had failed",
     "look for an earlier error"},
    {Status::internal_error, FI_EINVAL, "INTERNAL_ERROR", "the queue pair had an internal fault",
     "check the kernel log and reopen the endpoint"},
    {Status::unsupported, FI_EINVAL, "UNSUPPORTED_OP", "the device does not support the operation",
     "use a device that does, and check FI_SRD_FAULTS"},
    {Status::invalid_ah, FI_EINVAL, "INVALID_AH", "the address handle is not valid",
     "insert the peer into the address vector again"},
    {Status::local_access, FI_EINVAL, "LOCAL_ACCESS", "a local buffer is not accessible to the device",
     "keep the buffer mapped and its region open until the operation completes"},
    {Status::local_length, FI_EMSGSIZE, "LOCAL_LENGTH", "the transfer is longer than the device allows",
     "split it"},
    {Status::remote_access, FI_EINVAL, "REMOTE_ACCESS",
     "the remote key, range or access right is wrong, or the region is closed",
     "check them against the peer's fi_mr_reg call and the mr_mode"},
    {Status::remote_abort, FI_ECONNABORTED, "REMOTE_ABORT", "the peer reset the connection",
     "check whether it restarted or timed out, then try again"},
    {Status::no_destination, FI_ENOTCONN, "NO_DESTINATION",
     "the peer's endpoint has ended, or its port refuses us",
     "find out why it ended, and insert its new address if it restarted; if it still runs, have the firewall "
     "allow FI_SRD_PORTS"},
    {Status::receiver_not_ready, FI_ENORX, "RECEIVER_NOT_READY", "the peer had no room to receive",
     "make sure that it reads its completion queue"},
    {Status::remote_length, FI_EMSGSIZE, "REMOTE_LENGTH", "the packet was too long for the peer's buffer",
     "use the same provider and settings on both sides"},
    {Status::bad_response, FI_EREMOTEIO, "BAD_RESPONSE", "the peer sent something that makes no sense",
     "use the same srd version on both sides"},
    {Status::unresponsive, FI_ECONNABORTED, "UNRESPONSIVE", "the peer stopped answering",
     "check the peer and the network; to wait longer, raise FI_SRD_TIMEOUT_MS, and under efasim --timeout-ms "
     "too"},
    {Status::unknown_peer, FI_ENOTCONN, "UNKNOWN_PEER", "the target has no address handle for this endpoint",
     "have the target fi_av_insert our address first; or unset FI_SRD_STRICT_AH there, and if it has a named "
     "service or a socket address, set FI_SRD_AUTH_KEY on both sides"},
    {Status::unreachable, FI_EHOSTUNREACH, "UNREACHABLE", "the peer never answered",
     "check that it is running, and the address, FI_SRD_IFACE and firewalls"},
    {Status::feature_mismatch, FI_EINVAL, "FEATURE_MISMATCH",
     "the peer lacks a feature or speaks another version", "use the same srd version on both sides"},
    {Status::wrong_job_key, FI_EACCES, "WRONG_JOB_KEY",
     "the peer's job key differs from ours, or one of us has none",
     "give every process of the job the same FI_SRD_AUTH_KEY or auth_key"},
    {Status::atomic_blocked, FI_EBUSY, "ATOMIC_BLOCKED",
     "the target could not keep other atomics off a wide or accelerator element",
     "resume or end a stopped process on its host; FI_LOG_LEVEL=warn there says which, or what else"},
};

constexpr StatusInfo unknown{Status::ok, FI_EOTHER, "UNKNOWN",
                             "the device reported a status that srd does not know",
                             "look the number up in the device's documentation"};

}  // namespace

std::span<const StatusInfo> status_table() { return table; }

const StatusInfo& describe(Status status) {
    for (const StatusInfo& row : table) {
        if (row.status == status) return row;
    }
    return unknown;
}

}  // namespace srd
