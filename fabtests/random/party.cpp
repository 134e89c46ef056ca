#include "party.hpp"

#include <rdma/fi_cm.h>

#include <algorithm>
#include <cstring>
#include <utility>

#define MUST(call) must_succeed([&] { return TRY(call); }, #call)

namespace random_calls {
namespace {

// libfabric reports any failure of a provider's getinfo as FI_ENODATA.
void must_succeed(auto call, const char* text) {
    ssize_t result = call();
    for (int tries = 0; tries < 10'000 && (result == -FI_ENOMEM || result == -FI_ENODATA); ++tries)
        result = call();
    if (result != 0) fail(std::string(text) + ": " + fi_strerror(static_cast<int>(-result)));
}

}  // namespace

void close_object(fid* object) {
    if (const int result = TRY(fi_close(object))) fail(std::string("fi_close: ") + fi_strerror(-result));
}

Party::Party() {
    fi_info* hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("srd");
    hints->caps =
        FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_TRIGGER | FI_SOURCE;
    hints->ep_attr->type = FI_EP_RDM;
    MUST(fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, &info));
    fi_freeinfo(hints);

    fi_av_attr av_attributes{.type = FI_AV_TABLE};
    fi_cq_attr cq_attributes{.size = queue_size, .format = FI_CQ_FORMAT_TAGGED};
    fi_cntr_attr counter_attributes{};
    size_t name_size = name.size();
    MUST(fi_fabric(info->fabric_attr, &fabric, nullptr));
    MUST(fi_domain(fabric, info, &domain, nullptr));
    MUST(fi_av_open(domain, &av_attributes, &av, nullptr));
    MUST(fi_cq_open(domain, &cq_attributes, &cq, nullptr));
    MUST(fi_cntr_open(domain, &counter_attributes, &counter, nullptr));
    MUST(fi_endpoint(domain, info, &ep, nullptr));
    MUST(fi_ep_bind(ep, &av->fid, 0));
    MUST(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_ep_bind(ep, &counter->fid, FI_SEND | FI_RECV));
    MUST(fi_enable(ep));
    MUST(fi_getname(&ep->fid, name.data(), &name_size));
    toggle_region();
}

Party::~Party() {
    if (region_) toggle_region();
    close_object(&ep->fid);
    operations.clear();
    for (fid* object : {&counter->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid}) close_object(object);
    fi_freeinfo(info);
}

void Party::toggle_region() {
    if (region_) close_object(&std::exchange(region_, nullptr)->fid);
    memory_ = std::vector<char>(memory_.empty() ? region_size : 0);
    if (memory_.empty()) return;
    MUST(fi_mr_reg(domain, memory_.data(), memory_.size(), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, region_key, 0,
                   &region_, nullptr));
}

Operation& Party::prepare(const char* call, uint64_t flags, bool receives, size_t size) {
    fi_triggered_context context{.event_type = FI_TRIGGER_THRESHOLD};
    context.trigger.threshold = {counter, operations.size() / 2};
    return operations.emplace_back(Operation{context, call, flags, receives, {}, std::vector<char>(size)});
}

void Party::note_result(Operation& operation, ssize_t result) {
    if (result == -FI_EOTHER || result > 0) fail(operation.call + (" gave " + std::to_string(result)));
    if (result == 0) operation.state = Operation::State::pending;
    if (result != 0 || (operation.flags & FI_INJECT)) {
        const bool still_read = result == 0 && std::strstr(operation.call, "atomic");  // its results
        if (!still_read) operation.buffer = std::vector<char>();
    }
}

void Party::poll() {
    for (;;) {
        fi_cq_err_entry entry{};
        const ssize_t count = TRY(fi_cq_read(cq, &entry, 1));
        if (count == -FI_EAGAIN || count == -FI_ENOMEM) return;
        if (count == -FI_EAVAIL) {
            const ssize_t errors = TRY(fi_cq_readerr(cq, &entry, 0));
            if (errors == -FI_ENOMEM) return;
            if (errors != 1) fail("fi_cq_readerr gave " + std::to_string(errors));
            TRY(fi_cq_strerror(cq, entry.prov_errno, entry.err_data, nullptr, 0));
        } else if (count != 1) {
            fail("fi_cq_read gave " + std::to_string(count));
        }
        // Without a context it is a failed inject, or a peer's remote CQ data.
        if (entry.op_context) complete(entry.op_context, entry.flags, count == 1);
    }
}

void Party::complete(void* context, uint64_t flags, bool succeeded) {
    const auto found = std::find_if(operations.begin(), operations.end(),
                                    [&](const Operation& operation) { return &operation == context; });
    if (found == operations.end()) fail("a completion has an unknown context");
    Operation& operation = *found;
    if (operation.state != Operation::State::pending)
        fail(operation.call + std::string(operation.state == Operation::State::refused
                                              ? " was refused, and yet completed"
                                              : " completed twice"));
    // A multi-receive buffer ends with the entry that releases it.
    if ((operation.flags & FI_MULTI_RECV) && !(flags & FI_MULTI_RECV)) return;
    const bool claimed =
        succeeded && (operation.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD)) == (FI_PEEK | FI_CLAIM);
    operation.state = claimed ? Operation::State::claimed : Operation::State::ended;
    operation.buffer = std::vector<char>();
}

}  // namespace random_calls
