/* Extensions of the srd provider. Its manual describes them. */
#ifndef FI_EXT_SRD_H
#define FI_EXT_SRD_H

#include <rdma/fabric.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Values of fi_cq_err_entry.prov_errno. Those below 256 are the completion statuses of an EFA device. */
enum fi_srd_status {
    FI_SRD_STATUS_OK = 0,
    FI_SRD_STATUS_FLUSHED = 1,
    FI_SRD_STATUS_INTERNAL_ERROR = 2,
    FI_SRD_STATUS_UNSUPPORTED_OP = 3,
    FI_SRD_STATUS_INVALID_AH = 4,
    FI_SRD_STATUS_LOCAL_ACCESS = 5,
    FI_SRD_STATUS_LOCAL_LENGTH = 6,
    FI_SRD_STATUS_REMOTE_ACCESS = 7,
    FI_SRD_STATUS_REMOTE_ABORT = 8,
    FI_SRD_STATUS_NO_DESTINATION = 9,
    FI_SRD_STATUS_RECEIVER_NOT_READY = 10,
    FI_SRD_STATUS_REMOTE_LENGTH = 11,
    FI_SRD_STATUS_BAD_RESPONSE = 12,
    FI_SRD_STATUS_UNRESPONSIVE = 13,
    FI_SRD_STATUS_UNKNOWN_PEER = 14,
    FI_SRD_STATUS_UNREACHABLE = 15,
    FI_SRD_STATUS_FEATURE_MISMATCH = 18,
    FI_SRD_STATUS_WRONG_JOB_KEY = 256
};

/* One of an endpoint's counters. The name lives as long as the process. */
struct fi_srd_stat {
    const char* name;
    uint64_t value;
};

/* fi_open_ops(&ep->fid, FI_SRD_STATS_OPS, 0, (void **) &ops, NULL) gives a struct fi_srd_ops_stats. */
#define FI_SRD_STATS_OPS "srd_stats"

struct fi_srd_ops_stats {
    size_t size;
    /*
     * Fills at most `count` entries and returns how many counters there are, or a negative fabric errno.
     * Later releases add counters, so find one by its name and not by its position.
     */
    ssize_t (*read)(struct fid_ep* ep, struct fi_srd_stat* stats, size_t count);
};

/* fi_open_ops(&domain->fid, FI_SRD_HEAP_OPS, 0, (void **) &ops, NULL) gives a struct fi_srd_ops_heap. */
#define FI_SRD_HEAP_OPS "srd_heap"

struct fi_srd_ops_heap {
    size_t size;
    /*
     * Maps `length` zeroed, private bytes, aligned to a huge page and on huge pages where the kernel gives
     * them, and registers them as fi_mr_reg would. Closing the region unmaps them. `flags` are those of
     * fi_mr_reg. Returns 0 or a negative fabric errno.
     */
    int (*open)(struct fid_domain* domain, size_t length, uint64_t access, uint64_t requested_key,
                uint64_t flags, void** base, struct fid_mr** mr, void* context);
};

#ifdef __cplusplus
}
#endif

#endif /* FI_EXT_SRD_H */
