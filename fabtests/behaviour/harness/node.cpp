#include "harness/node.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "harness/accelerator.hpp"

namespace behaviour {

namespace {

thread_local std::vector<Node*> nodes;

constexpr uint64_t marker_tag = 0x6D61726B6572;

Completion read_error(fid_cq* cq) {
    Completion entry{};
    OK(fi_cq_readerr(cq, &entry, 0));
    // The provider's err_data lasts only until the next read.
    if (entry.err_data) entry.details = Buffer(entry.err_data, entry.err_data_size);
    if (entry.prov_errno) {
        const char* text = fi_cq_strerror(cq, entry.prov_errno, entry.err_data, nullptr, 0);
        entry.text = text ? text : "";
    }
    return entry;
}

}  // namespace

Info hints_for(const Options& options) {
    Info hints(fi_allocinfo());
    hints->fabric_attr->prov_name = strdup("srd");
    hints->caps = options.caps;
    hints->addr_format = options.addr_format;
    hints->ep_attr->type = options.type;
    hints->domain_attr->mr_mode = options.mr_mode;
    hints->domain_attr->threading = options.threading;
    hints->domain_attr->data_progress = options.progress;
    hints->domain_attr->tclass = options.traffic_class;
    hints->domain_attr->av_type = options.av_type;
    if (options.domain_key) {
        hints->domain_attr->auth_key = reinterpret_cast<uint8_t*>(strdup(options.domain_key));
        hints->domain_attr->auth_key_size = strlen(options.domain_key);
    }
    hints->tx_attr->op_flags = options.op_flags;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = options.order;
    return hints;
}

Info query(const Info& hints, const char* host, const char* service, uint64_t flags, uint32_t version) {
    fi_info* list = nullptr;
    const int result = fi_getinfo(version, host, service, flags, hints.get(), &list);
    if (result != -FI_ENODATA) require_success(result, "fi_getinfo");
    return Info(list);
}

Name name_of(fid_ep* ep) {
    Name name;
    OK(fi_getname(&ep->fid, name.bytes.data(), &name.size));
    return name;
}

bool operator==(const Outcome& left, const Outcome& right) {
    return left.err == right.err && left.status == right.status;
}

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
    return stream << '"' << fi_strerror(outcome.err) << "\" with status " << outcome.status;
}

std::ostream& operator<<(std::ostream& stream, const Completion& entry) {
    return stream << Outcome(entry) << ' ' << entry.text;
}

Node::Node(const Options& options)
    : options(options),
      info(query(hints_for(on_accelerator() ? with_hmem(options) : options), options.host, options.service,
                 options.host ? FI_SOURCE : 0, options.version)),
      polled(options.polled) {
    if (!info) fail("fi_getinfo has no srd entry for these hints; is FI_PROVIDER_PATH set?");
    OK(fi_fabric(info->fabric_attr, fabric.out(), nullptr));
    OK(fi_domain(fabric, info.get(), domain.out(), nullptr));
    if (on_accelerator()) disguise = std::make_shared<Disguise>(domain);
    fi_av_attr av_attr{.type = options.av_type,
                       .rx_ctx_bits = options.context_bits,
                       .name = options.av_name,
                       .flags = options.av_flags};
    OK(fi_av_open(domain, &av_attr, av.out(), nullptr));
    shared_addresses = static_cast<const fi_addr_t*>(av_attr.map_addr);
    fi_eq_attr eq_attr{.wait_obj = FI_WAIT_UNSPEC};
    if (options.type == FI_EP_MSG) OK(fi_eq_open(fabric, &eq_attr, eq.out(), nullptr));
    fi_cq_attr cq_attr{.size = options.cq_size, .format = options.cq_format, .wait_obj = options.wait};
    OK(fi_cq_open(domain, &cq_attr, cq.out(), nullptr));
    for (const uint64_t event : {FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE}) {
        if (options.counted & event) bound_counters_[event] = open_counter();
    }
    replace_endpoint(open_endpoint());
    nodes.push_back(this);
}

Node::~Node() { std::erase(nodes, this); }

void Node::replace_endpoint(Handle<fid_ep> other) { std::swap(*ep.out(), *other.out()); }

Handle<fid_ep> Node::open_endpoint(fi_info* other_info, const std::vector<fid*>& also_bound) {
    Handle<fid_ep> endpoint;
    OK(fi_endpoint(domain, other_info ? other_info : info.get(), endpoint.out(), nullptr));
    OK(fi_ep_bind(endpoint, eq ? eq.id() : av.id(), 0));
    for (fid* object : also_bound) OK(fi_ep_bind(endpoint, object, 0));
    const uint64_t selective = options.selective ? FI_SELECTIVE_COMPLETION : 0;
    OK(fi_ep_bind(endpoint, cq.id(), FI_TRANSMIT | FI_RECV | selective));
    for (const auto& [event, counter] : bound_counters_) OK(fi_ep_bind(endpoint, &counter->fid, event));
    OK(fi_enable(endpoint));
    if (disguise) disguise->cover(endpoint);
    return endpoint;
}

fid_cntr* Node::open_counter() {
    fi_cntr_attr attr{.events = FI_CNTR_EVENTS_COMP, .wait_obj = options.wait};
    OK(fi_cntr_open(domain, &attr, counters.emplace_back().out(), nullptr));
    return counters.back();
}

fi_addr_t Node::insert(const Name& peer, Where where) {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    if (fi_av_insert(av, peer.bytes.data(), 1, &address, 0, nullptr) != 1) fail("fi_av_insert failed", where);
    return address;
}

std::string Node::host() const { return over_efa() ? info->nic->link_attr->address : "127.0.0.1"; }

uint64_t Node::stat(const std::string& name) const {
    void* table = nullptr;
    OK(fi_open_ops(ep.id(), FI_SRD_STATS_OPS, 0, &table, nullptr));
    const auto* ops = static_cast<fi_srd_ops_stats*>(table);
    const ssize_t count = ops->read(ep, nullptr, 0);
    OK(count);
    std::vector<fi_srd_stat> stats(count);
    OK(ops->read(ep, stats.data(), stats.size()));
    for (const fi_srd_stat& stat : stats) {
        if (stat.name == name) return stat.value;
    }
    fail("no counter is called " + name);
}

void Node::send(Buffer& from, fi_addr_t peer, uint64_t tag, uint64_t flags, Where where) {
    const iovec iov = from.whole();
    const fi_msg_tagged message{.msg_iov = &iov, .iov_count = 1, .addr = peer, .tag = tag, .context = &from};
    post([&] { return fi_tsendmsg(ep, &message, flags | FI_COMPLETION); }, "fi_tsendmsg", where);
}

void Node::receive(Buffer& into, uint64_t tag, fi_addr_t peer, Where where) {
    const iovec iov = into.whole();
    const fi_msg_tagged message{.msg_iov = &iov, .iov_count = 1, .addr = peer, .tag = tag, .context = &into};
    post([&] { return fi_trecvmsg(ep, &message, FI_COMPLETION); }, "fi_trecvmsg", where);
}

void Node::write(Buffer& from, Remote to, uint64_t flags, Where where) {
    const iovec iov = from.whole();
    const fi_rma_iov target{to.addr, from.size(), to.key};
    const fi_msg_rma message{&iov, nullptr, 1, to.peer, &target, 1, &from};
    post([&] { return fi_writemsg(ep, &message, flags | FI_COMPLETION); }, "fi_writemsg", where);
}

void Node::read(Buffer& into, Remote from, uint64_t flags, Where where) {
    const iovec iov = into.whole();
    const fi_rma_iov target{from.addr, into.size(), from.key};
    const fi_msg_rma message{&iov, nullptr, 1, from.peer, &target, 1, &into};
    post([&] { return fi_readmsg(ep, &message, flags | FI_COMPLETION); }, "fi_readmsg", where);
}

void Node::fetch_add(uint64_t& fetched, Remote word, Where where) {
    static uint64_t one = 1;
    const fi_ioc operand{&one, 1};
    fi_ioc result{&fetched, 1};
    const fi_rma_ioc target{word.addr, 1, word.key};
    const fi_msg_atomic message{&operand, nullptr, 1, word.peer, &target, 1, FI_UINT64, FI_SUM, &fetched};
    post([&] { return fi_fetch_atomicmsg(ep, &message, &result, nullptr, 1, FI_COMPLETION); },
         "fi_fetch_atomicmsg", where);
}

Completion Node::next(Where where) {
    until([&] { return !completions_.empty(); }, patience, where);
    Completion entry = std::move(completions_.front());
    completions_.pop_front();
    return entry;
}

Completion Node::result(const void* context, Where where) {
    until([&] { return finished(context); }, patience, where);
    const auto found = std::find_if(completions_.begin(), completions_.end(),
                                    [&](const Completion& entry) { return entry.op_context == context; });
    Completion entry = std::move(*found);
    completions_.erase(found);
    return entry;
}

Completion Node::done(const void* context, Where where) {
    Completion entry = result(context, where);
    if (entry.err) fail(std::string("completed with: ") + fi_strerror(entry.err) + ". " + entry.text, where);
    return entry;
}

bool Node::finished(const void* context) const {
    return std::any_of(completions_.begin(), completions_.end(),
                       [&](const Completion& entry) { return entry.op_context == context; });
}

bool Node::quiet() {
    settle();
    return completions_.empty();
}

bool Node::poll() {
    // Every CQ format is a prefix of the error entry, so one read serves them all.
    Completion entry{};
    const ssize_t count = fi_cq_readfrom(cq, static_cast<fi_cq_err_entry*>(&entry), 1, &entry.source);
    if (count == -FI_EAGAIN) return false;
    if (count != 1 && count != -FI_EAVAIL) fail("fi_cq_readfrom returned " + std::to_string(count));
    completions_.push_back(count == 1 ? std::move(entry) : read_error(cq));
    if (disguise) completions_.back().buf = host_address(completions_.back().buf);
    return true;
}

bool Node::poll_all() {
    bool any = false;
    for (Node* node : nodes) {
        if (node->polled && node->cq) any |= node->poll();
    }
    return any;
}

void Node::forget_all() { nodes.clear(); }

Region::Region(Node& node, void* start, size_t size, uint64_t access) {
    // Above 32 bits, since programs use pointers as keys.
    static std::atomic<uint64_t> next_key = 0x7F0000000000;
    OK(fi_mr_reg(node.domain, start, size, access, 0, next_key += 16, 0, mr.out(), nullptr));
    if (node.disguise) start = device_address(start);
    base_ = node.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? reinterpret_cast<uintptr_t>(start) : 0;
    key_ = fi_mr_key(mr);
}

const fi_srd_ops_heap& heap_of(Node& node) {
    void* ops = nullptr;
    OK(fi_open_ops(node.domain.id(), FI_SRD_HEAP_OPS, 0, &ops, nullptr));
    return *static_cast<fi_srd_ops_heap*>(ops);
}

Completion deliver(Node& from, fi_addr_t address, Node& to, Where where) {
    Buffer out = pattern(8), in(8);
    to.receive(in, marker_tag, FI_ADDR_UNSPEC, where);
    from.send(out, address, marker_tag, 0, where);
    from.done(&out, where);
    Completion entry = to.result(&in, where);
    if (in != out) fail("the message did not arrive intact", where);
    return entry;
}

Completion try_write(Node& node, Remote to, size_t size, uint64_t seed) {
    Buffer out = pattern(size, seed);
    node.write(out, to);
    return node.result(&out);
}

Completion try_read(Node& node, Remote from, size_t size) {
    Buffer in(size);
    node.read(in, from);
    return node.result(&in);
}

bool works(Node& from, fi_addr_t address, Node& to, Where where) {
    return deliver(from, address, to, where).err == 0;
}

}  // namespace behaviour
