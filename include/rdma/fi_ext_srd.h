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
    FI_SRD_STATUS_WRONG_JOB_KEY = 256,
    FI_SRD_STATUS_ATOMIC_BLOCKED = 257
};

/* One of an endpoint's counters. The name lives as long as the process. */
struct fi_srd_stat {
    const char* name;
    uint64_t value;
};

/* Bits of fi_srd_peer.flags. Each side holds the other back when it has too many unexpected messages. */
#define FI_SRD_PEER_HELD_BACK (1ULL << 0)
#define FI_SRD_PEER_HOLDS_US_BACK (1ULL << 1)

/* A peer that an endpoint has a link to. A figure that the device does not know is 0. */
struct fi_srd_peer {
    fi_addr_t addr;   /* FI_ADDR_NOTAVAIL if it is not in the address vector */
    char address[56]; /* for people, such as "10.0.0.1:4000" */
    char device[8];   /* "shm", "udp" or "efa" */
    uint64_t flags;
    uint64_t round_trip_ns; /* smoothed */
    uint64_t packets_sent;
    uint64_t resends;
    uint64_t congestion_window; /* in bytes */
    uint64_t silence_ns;        /* while we depend on it; this is what FI_SRD_TIMEOUT_MS bounds */
    uint64_t pending;           /* our operations that are under way with it */
    uint64_t unexpected;        /* its messages that no receive has matched */
};

/* How many operations have failed in one way. */
struct fi_srd_error_count {
    int err;    /* as in fi_cq_err_entry */
    int status; /* its prov_errno */
    uint64_t count;
};

/* What holds an operation up. Later releases may add values. */
enum fi_srd_wait {
    FI_SRD_WAIT_MESSAGE = 1, /* no message has matched this receive */
    FI_SRD_WAIT_RECEIVE = 2, /* the receiver has yet to take this message */
    FI_SRD_WAIT_CONTACT = 3, /* the peer has never answered */
    FI_SRD_WAIT_ROOM = 4,    /* the link is full, or earlier operations come first */
    FI_SRD_WAIT_ANSWER = 5,  /* it has been sent, and not acknowledged or answered */
    FI_SRD_WAIT_DATA = 6     /* its payload is on the way */
};

/* An operation that has not completed, or a message that no receive has taken. */
struct fi_srd_pending {
    void* context;
    uint64_t flags;   /* as in its completion, such as FI_TAGGED | FI_RECV */
    fi_addr_t addr;   /* FI_ADDR_NOTAVAIL for any peer, or one that is not in the address vector */
    char address[56]; /* empty for any peer */
    uint64_t tag;
    uint64_t ignore;
    uint64_t length;
    /* A lower bound, since operations are not timed. It starts no later than the first look that finds it. */
    uint64_t age_ns;
    uint64_t waits_for; /* an enum fi_srd_wait */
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
    /*
     * These too fill at most `count` entries and return how many there are. `size` is the size of one entry
     * as the caller knows it: later releases add fields at the end, and those unknown to srd are zeroed.
     * They hold the domain up while they look at every peer and operation.
     */
    ssize_t (*read_peers)(struct fid_ep* ep, struct fi_srd_peer* peers, size_t count, size_t size);
    ssize_t (*read_errors)(struct fid_ep* ep, struct fi_srd_error_count* errors, size_t count, size_t size);
    /* The oldest come first. */
    ssize_t (*read_pending)(struct fid_ep* ep, struct fi_srd_pending* operations, size_t count, size_t size);
    ssize_t (*read_unexpected)(struct fid_ep* ep, struct fi_srd_pending* messages, size_t count, size_t size);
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
    /*
     * The same on shared memory, which peers on this host then map: their RMA and atomics on it become loads
     * and stores. A forked child shares it too. It is there if `size` reaches past it.
     */
    int (*open_mapped)(struct fid_domain* domain, size_t length, uint64_t access, uint64_t requested_key,
                       uint64_t flags, void** base, struct fid_mr** mr, void* context);
};

#ifdef __cplusplus
}
#endif

#endif /* FI_EXT_SRD_H */
