// A node is one party to a test: an endpoint with its own fabric, domain, AV and CQ.
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext_srd.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>

#include <array>
#include <deque>
#include <map>
#include <memory>

#include "harness/basics.hpp"

namespace behaviour {

constexpr uint32_t api_version = FI_VERSION(1, 17);
constexpr uint64_t usual_caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE | FI_DIRECTED_RECV;
constexpr uint64_t any_access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr int basic_mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

struct Options {
    uint64_t caps = usual_caps;
    fi_ep_type type = FI_EP_RDM;
    uint32_t addr_format = FI_FORMAT_UNSPEC;
    const char* host = nullptr;  // With `service`, where the endpoint listens.
    const char* service = nullptr;
    int mr_mode = 0;
    fi_threading threading = FI_THREAD_UNSPEC;
    fi_progress progress = FI_PROGRESS_UNSPEC;
    uint64_t order = FI_ORDER_SAS;
    uint64_t op_flags = 0;  // The default flags of transmits.
    fi_av_type av_type = FI_AV_TABLE;
    int context_bits = 0;
    const char* av_name = nullptr;
    uint64_t av_flags = 0;
    fi_cq_format cq_format = FI_CQ_FORMAT_TAGGED;
    size_t cq_size = 0;
    fi_wait_obj wait = FI_WAIT_NONE;  // Of the CQ and the counters.
    bool selective = false;
    uint64_t counted = 0;  // Each of these events gets a counter of its own.
    bool polled = true;
    const char* domain_key = nullptr;
    uint32_t traffic_class = FI_TC_UNSPEC;  // Of the domain.
    uint32_t version = api_version;
};

struct FreeInfo {
    void operator()(fi_info* info) const { fi_freeinfo(info); }
};
using Info = std::unique_ptr<fi_info, FreeInfo>;

Info hints_for(const Options& options = {});
// Empty when nothing matches.
Info query(const Info& hints, const char* host = nullptr, const char* service = nullptr, uint64_t flags = 0,
           uint32_t version = api_version);

struct Name {
    std::array<char, 64> bytes{};
    size_t size = bytes.size();
    bool operator==(const Name&) const = default;
};
Name name_of(fid_ep* ep);

// A CQ entry of either kind: `err` is 0 for a success.
struct Completion : fi_cq_err_entry {
    fi_addr_t source = FI_ADDR_NOTAVAIL;
    std::string text;  // From fi_cq_strerror.
    Buffer details;    // A copy of err_data.
};

// How an operation ended, in a form that prints well.
struct Outcome {
    Outcome(int err, int status) : err(err), status(status) {}
    Outcome(const Completion& entry) : Outcome(entry.err, entry.prov_errno) {}
    int err;
    int status;
};
bool operator==(const Outcome& left, const Outcome& right);
std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);
std::ostream& operator<<(std::ostream& stream, const Completion& entry);

inline const Outcome succeeded{0, FI_SRD_STATUS_OK};
inline const Outcome access_refused{FI_EINVAL, FI_SRD_STATUS_REMOTE_ACCESS};
inline const Outcome unknown_to_target{FI_ENOTCONN, FI_SRD_STATUS_UNKNOWN_PEER};

// A place in a peer's memory.
struct Remote {
    fi_addr_t peer;
    uint64_t addr;
    uint64_t key;
    Remote operator+(uint64_t offset) const { return {peer, addr + offset, key}; }
};

class Disguise;

class Node {
public:
    explicit Node(const Options& options = {});
    Node(const Node&) = delete;
    ~Node();

    // A further endpoint on the same AV or EQ, CQ and counters.
    Handle<fid_ep> open_endpoint(fi_info* other_info = nullptr, const std::vector<fid*>& also_bound = {});
    // Has the shorthands below post to that one, and closes the last.
    void replace_endpoint(Handle<fid_ep> other);
    // A counter that no endpoint feeds.
    fid_cntr* open_counter();
    fid_cntr* counter(uint64_t event) const { return bound_counters_.at(event); }

    Name name() const { return name_of(ep); }
    fi_addr_t insert(const Name& peer, Where where = {});
    fi_addr_t insert(const Node& peer, Where where = {}) { return insert(peer.name(), where); }
    // The host part of the address, as messages spell it.
    std::string host() const;
    uint64_t stat(const std::string& name) const;

    // Shorthands for the tagged, RMA and atomic `msg` calls. The buffer's address is the context.
    void send(Buffer& from, fi_addr_t peer, uint64_t tag = 0, uint64_t flags = 0, Where where = {});
    void receive(Buffer& into, uint64_t tag = 0, fi_addr_t peer = FI_ADDR_UNSPEC, Where where = {});
    void write(Buffer& from, Remote to, uint64_t flags = 0, Where where = {});
    void read(Buffer& into, Remote from, uint64_t flags = 0, Where where = {});
    void fetch_add(uint64_t& fetched, Remote word, Where where = {});  // Adds one.

    // Each waits for a completion and takes it: the oldest, that of one operation, or one that must be good.
    Completion next(Where where = {});
    Completion result(const void* context, Where where = {});
    Completion done(const void* context, Where where = {});
    bool finished(const void* context) const;
    // True if no completion is waiting and none turns up shortly.
    bool quiet();

    // Reads the CQ of each polled node that this thread opened. True if one had an entry.
    static bool poll_all();
    // For a forked child, which must leave its parent's nodes alone.
    static void forget_all();

    // In the order of opening, so that they close in reverse.
    const Options options;
    Info info;
    Handle<fid_fabric> fabric;
    Handle<fid_eq> eq;  // Only for FI_EP_MSG.
    Handle<fid_domain> domain;
    std::shared_ptr<Disguise> disguise;  // Null unless on_accelerator().
    Handle<fid_av> av;
    const fi_addr_t* shared_addresses = nullptr;  // Of a named AV.
    Handle<fid_cq> cq;
    std::vector<Handle<fid_cntr>> counters;
    Handle<fid_ep> ep;

    bool polled;  // While false, the harness makes no call on this node's behalf.

private:
    bool poll();

    std::map<uint64_t, fid_cntr*> bound_counters_;
    std::deque<Completion> completions_;
};

// Registered memory, under a key of its own.
class Region {
public:
    Region(Node& node, void* start, size_t size, uint64_t access = any_access);
    Region(Node& node, Buffer& buffer, uint64_t access = any_access)
        : Region(node, buffer.data(), buffer.size(), access) {}

    // The first byte, for an initiator that knows the owner as `peer`.
    Remote at(fi_addr_t peer) const { return {peer, base_, key_}; }

    Handle<fid_mr> mr;

private:
    uint64_t base_;
    uint64_t key_;
};

const fi_srd_ops_heap& heap_of(Node& node);

// Two nodes that know each other.
struct Pair {
    explicit Pair(const Options& options = {}) : a(options), b(options) {}
    Node a;
    Node b;
    fi_addr_t to_b = a.insert(b);
    fi_addr_t to_a = b.insert(a);
};

// Puts a test through both kinds of RMA. With the second, an EFA device does the work by itself.
#define EACH_MR_MODE GENERATE(0, +behaviour::basic_mr_mode)

// Passes one message and returns its receive completion. As sends keep their order, all that `from` sent
// earlier has then reached `to`.
Completion deliver(Node& from, fi_addr_t address, Node& to, Where where = {});

// Writes a pattern and returns the completion, good or bad.
Completion try_write(Node& node, Remote to, size_t size, uint64_t seed = 1);
Completion try_read(Node& node, Remote from, size_t size);

// True if a message gets through, which is how a test shows that a refusal broke nothing.
bool works(Node& from, fi_addr_t address, Node& to, Where where = {});

}  // namespace behaviour
