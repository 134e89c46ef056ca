#include "fabric.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_ext_srd.h>
#include <rdma/fi_tagged.h>

#include <cstring>

namespace bench {
namespace {

constexpr std::uint32_t api_version = FI_VERSION(1, 17);
constexpr std::size_t max_address = 512;

void check(const char* call, ssize_t status) {
    if (status < 0) fail_call(call, status);
}

template <typename Object>
Owned<Object> open(const char* name, auto call) {
    Object* object = nullptr;
    check(name, call(&object));
    return Owned<Object>(object);
}

std::uint64_t one_sided_capability(Test test) {
    if (test == Test::write || test == Test::read || test == Test::write_latency) return FI_RMA;
    return test == Test::fetch_add ? FI_ATOMIC : 0;
}

Owned<fi_info> query(const fi_info& hints) {
    fi_info* first = nullptr;
    if (fi_getinfo(api_version, nullptr, nullptr, 0, &hints, &first) != 0) return nullptr;
    const Owned<fi_info> offers(first);
    // A provider by itself beats the same one under a utility layer, which may be listed earlier.
    for (const fi_info* offer = first; offer != nullptr; offer = offer->next)
        if (strcasecmp(offer->fabric_attr->prov_name, hints.fabric_attr->prov_name) == 0)
            return Owned<fi_info>(fi_dupinfo(offer));
    return Owned<fi_info>(fi_dupinfo(first));
}

// Asks for no more than the test needs and accepts every common mode, which leaves each provider
// free to take its fastest path. shm, for one, copies directly only without RMA ordering.
Owned<fi_info> choose(const std::string& provider, const Job& job) {
    const Owned<fi_info> hints(fi_allocinfo());
    if (!hints) throw std::bad_alloc();
    hints->fabric_attr->prov_name = strdup(provider.c_str());
    hints->ep_attr->type = FI_EP_RDM;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_ENDPOINT;

    hints->caps = FI_TAGGED | one_sided_capability(job.test);
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = job.thread_safe ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    if (job.posted_tags != 0) hints->rx_attr->size = job.posted_tags + 4 * window;
    if (auto info = query(*hints)) return info;

    hints->rx_attr->size = 0;  // some providers hold more receives than they will promise
    if (auto info = query(*hints)) return info;

    hints->caps = FI_TAGGED;
    if (!query(*hints))
        throw ExitError(Exit::unavailable,
                        "libfabric has no provider '" + provider + "' with tagged messages");
    throw ExitError(Exit::unavailable,
                    provider + " has no " + (job.test == Test::fetch_add ? "atomics" : "RMA"));
}

}  // namespace

void fail_call(const char* call, ssize_t error) {
    const bool lacking = error == -FI_ENOSYS || error == -FI_EOPNOTSUPP;
    throw ExitError(lacking ? Exit::unavailable : Exit::failed,
                    std::string(call) + ": " + fi_strerror(static_cast<int>(-error)));
}

FabricDomain::FabricDomain(const std::string& provider, const Job& job)
    : target_of_rma_(one_sided_capability(job.test) != 0), info_(choose(provider, job)) {
    if (job.size > info_->ep_attr->max_msg_size)
        throw ExitError(Exit::unavailable,
                        provider + " carries at most " + format_size(info_->ep_attr->max_msg_size));

    fi_av_attr av_attr{.type = info_->domain_attr->av_type,
                       .count = job.idle_peers + std::size_t{2} * std::max<std::size_t>(job.threads, 1)};
    fabric_ =
        open<fid_fabric>("fi_fabric", [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
    domain_ = open<fid_domain>("fi_domain",
                               [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
    av_ = open<fid_av>("fi_av_open",
                       [&](auto out) { return fi_av_open(domain_.get(), &av_attr, out, nullptr); });
}

Owned<fid_cq> FabricDomain::open_queue(std::size_t size) {
    fi_cq_attr attr{.size = size, .format = FI_CQ_FORMAT_CONTEXT};
    return open<fid_cq>("fi_cq_open",
                        [&](auto out) { return fi_cq_open(domain_.get(), &attr, out, nullptr); });
}

Owned<fid_ep> FabricDomain::open_endpoint(fid_cq& queue) {
    auto endpoint = open<fid_ep>(
        "fi_endpoint", [&](auto out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
    check("fi_ep_bind", fi_ep_bind(endpoint.get(), &av_->fid, 0));
    check("fi_ep_bind", fi_ep_bind(endpoint.get(), &queue.fid, FI_TRANSMIT | FI_RECV));
    check("fi_enable", fi_enable(endpoint.get()));
    return endpoint;
}

std::string address_of(fid_ep* endpoint) {
    std::string address(max_address, '\0');
    std::size_t length = address.size();
    check("fi_getname", fi_getname(&endpoint->fid, address.data(), &length));
    address.resize(length);
    return address;
}

fi_addr_t FabricDomain::insert(std::string address) {
    address.resize(max_address);  // the provider reads its own length, whatever the partner sent
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    if (fi_av_insert(av_.get(), address.data(), 1, &peer, 0, nullptr) != 1)
        throw ExitError(Exit::failed, "fi_av_insert refused a peer's address");
    return peer;
}

Owned<fid_mr> FabricDomain::register_memory(std::span<std::byte> memory, fid_ep& endpoint) {
    const int mode = info_->domain_attr->mr_mode;
    if (!target_of_rma_ && (mode & FI_MR_LOCAL) == 0) return {};

    const std::uint64_t one_sided = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    const std::uint64_t access = FI_SEND | FI_RECV | (target_of_rma_ ? one_sided : 0);
    auto region = open<fid_mr>("fi_mr_reg", [&](auto out) {
        return fi_mr_reg(domain_.get(), memory.data(), memory.size(), access, 0, ++last_key_, 0, out,
                         nullptr);
    });
    if ((mode & FI_MR_ENDPOINT) != 0) {
        check("fi_mr_bind", fi_mr_bind(region.get(), &endpoint.fid, 0));
        check("fi_mr_enable", fi_mr_enable(region.get()));
    }
    return region;
}

Owned<fid_mr> FabricDomain::open_mapped_heap(std::size_t size, void*& base) {
    const std::string provider = info_->fabric_attr->prov_name;
    fi_srd_ops_heap* heaps = nullptr;
    if (provider != "srd" ||
        fi_open_ops(&domain_->fid, FI_SRD_HEAP_OPS, 0, reinterpret_cast<void**>(&heaps), nullptr) != 0 ||
        heaps->size <= offsetof(fi_srd_ops_heap, open_mapped))
        throw ExitError(Exit::unavailable, provider + " has no mapped heap");
    return open<fid_mr>("open_mapped", [&](auto out) {
        return heaps->open_mapped(domain_.get(), size, FI_REMOTE_READ | FI_REMOTE_WRITE, ++last_key_, 0,
                                  &base, out, nullptr);
    });
}

RemoteMemory FabricDomain::name_for_peers(fid_mr& region, const void* start) const {
    const bool by_address = (info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
    return {.address = by_address ? reinterpret_cast<std::uintptr_t>(start) : 0, .key = fi_mr_key(&region)};
}

EndpointGroup::EndpointGroup(FabricDomain& domain, Heartbeat& heartbeat)
    : heartbeat_(heartbeat), domain_(domain), cq_(domain.open_queue(4 * operations_.size())) {
    for (Operation& operation : operations_) operation.next = std::exchange(spare_, &operation);
}

RemoteMemory EndpointGroup::expose(std::span<std::byte> memory, fid_ep* endpoint) {
    region_ = domain_.register_memory(memory, *endpoint);
    if (!region_) return {};
    descriptor_ = fi_mr_desc(region_.get());
    return domain_.name_for_peers(*region_, memory.data());
}

void EndpointGroup::post_other_tags(fid_ep* endpoint, std::uint64_t first_tag, std::size_t count) {
    other_tags_.resize(count);
    for (std::size_t i = 0; i < count; ++i) {
        const ssize_t status =
            fi_trecv(endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, first_tag + i, 0, &other_tags_[i]);
        if (status == -FI_EAGAIN || status == -FI_ENOMEM)
            throw ExitError(Exit::unavailable, std::string(domain_.info().fabric_attr->prov_name) +
                                                   " holds only " + std::to_string(i) + " posted receives");
        check("fi_trecv", status);
    }
}

void EndpointGroup::fail_completion(ssize_t status) {
    fi_cq_err_entry entry{};
    if (status != -FI_EAVAIL || fi_cq_readerr(cq_.get(), &entry, 0) != 1) fail_call("fi_cq_read", status);
    std::array<char, 512> text{};
    const char* detail =
        fi_cq_strerror(cq_.get(), entry.prov_errno, entry.err_data, text.data(), text.size());
    throw ExitError(Exit::failed, std::string("an operation failed: ") + fi_strerror(entry.err) + " (" +
                                      (detail != nullptr ? detail : "no detail") + ")");
}

}  // namespace bench
