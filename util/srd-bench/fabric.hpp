// libfabric's objects, owned, and opened the same way for every provider.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "heartbeat.hpp"
#include "job.hpp"

namespace bench {

struct Release {
    void operator()(fi_info* info) const { fi_freeinfo(info); }
    void operator()(auto* object) const { fi_close(&object->fid); }
};

template <typename Object>
using Owned = std::unique_ptr<Object, Release>;

[[noreturn]] void fail_call(const char* call, ssize_t error);

// Registered memory, as a peer names it.
struct RemoteMemory {
    std::uint64_t address = 0;
    std::uint64_t key = 0;
};

std::string address_of(fid_ep* endpoint);

// A domain and its address vector.
class FabricDomain {
public:
    FabricDomain(const std::string& provider, const Job& job);

    const fi_info& info() const { return *info_; }
    fi_addr_t insert(std::string address);

    Owned<fid_cq> open_queue(std::size_t size);
    Owned<fid_ep> open_endpoint(fid_cq& queue);
    // Null unless the job or the provider needs memory to be registered.
    Owned<fid_mr> register_memory(std::span<std::byte> memory, fid_ep& endpoint);
    Owned<fid_mr> open_mapped_heap(std::size_t size, void*& base);
    RemoteMemory name_for_peers(fid_mr& region, const void* start) const;

private:
    bool target_of_rma_;
    std::atomic<std::uint64_t> last_key_ = 0;
    Owned<fi_info> info_;
    Owned<fid_fabric> fabric_;
    Owned<fid_domain> domain_;
    Owned<fid_av> av_;
};

// What one thread drives: a completion queue, and the endpoints that share it.
class EndpointGroup {
public:
    EndpointGroup(FabricDomain& domain, Heartbeat& heartbeat);

    fid_ep* open_endpoint() { return endpoints_.emplace_back(domain_.open_endpoint(*cq_)).get(); }

    // Registers `memory` if the job or the provider needs that. Once per group.
    RemoteMemory expose(std::span<std::byte> memory, fid_ep* endpoint);
    void* descriptor() const { return descriptor_; }

    // Posts receives that nothing will match.
    void post_other_tags(fid_ep* endpoint, std::uint64_t first_tag, std::size_t count);

    // Each of these repeats `call` until the provider accepts it. The last two pass it a context.
    void inject(const char* name, auto call) {
        for (ssize_t status = call(); status != 0; status = call()) {
            if (status != -FI_EAGAIN) fail_call(name, status);
            poll();
        }
    }
    void transmit(const char* name, auto call) { start(name, transmits_pending_, call); }
    void receive(const char* name, auto call) { start(name, receives_pending_, call); }

    void finish_transmits() {
        while (transmits_pending_ != 0) poll();
    }
    void finish_receives(std::size_t all_but = 0) {
        while (receives_pending_ > all_but) poll();
    }

    void poll() {
        std::array<fi_cq_entry, window> entries;
        const ssize_t count = fi_cq_read(cq_.get(), entries.data(), entries.size());
        if (count < 0 && count != -FI_EAGAIN) fail_completion(count);
        if (count > 0) heartbeat_.beat();
        for (ssize_t i = 0; i < count; ++i) {
            auto* operation = static_cast<Operation*>(entries[i].op_context);
            --*operation->pending;
            operation->next = std::exchange(spare_, operation);
        }
    }

private:
    struct Operation {
        fi_context2 provider_scratch;  // first, as FI_CONTEXT and FI_CONTEXT2 require
        std::size_t* pending;
        Operation* next;  // while it is spare
    };

    void start(const char* name, std::size_t& pending, auto call) {
        while (spare_ == nullptr) poll();
        Operation* operation = std::exchange(spare_, spare_->next);
        operation->pending = &pending;
        ++pending;
        inject(name, [&] { return call(operation); });
    }

    [[noreturn]] void fail_completion(ssize_t status);

    std::array<Operation, 4 * window> operations_{};
    Operation* spare_ = nullptr;
    std::vector<fi_context2> other_tags_;
    std::size_t transmits_pending_ = 0;
    std::size_t receives_pending_ = 0;
    void* descriptor_ = nullptr;
    Heartbeat& heartbeat_;
    FabricDomain& domain_;

    // Closed from the last to the first, and before the contexts above are freed.
    Owned<fid_cq> cq_;
    Owned<fid_mr> region_;
    std::vector<Owned<fid_ep>> endpoints_;
};

}  // namespace bench
