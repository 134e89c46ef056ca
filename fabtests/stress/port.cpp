#include "port.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>

#include <algorithm>

#include "common/failure.hpp"

namespace stress {
namespace {

void check(ssize_t result, const char* call) {
    if (result < 0) require(false, std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

Info find_srd() {
    const Info hints(fi_allocinfo(), fi_freeinfo);
    hints->fabric_attr->prov_name = strdup("srd");
    hints->caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    fi_info* found = nullptr;
    check(fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints.get(), &found), "fi_getinfo");
    return {found, fi_freeinfo};
}

}  // namespace

void require(bool condition, const std::string& otherwise) {
    if (!condition) throw tool::ExitError(tool::Exit::failed, otherwise);
}

void Port::preload() { find_srd(); }

template <class Object, class Open>
Object* Port::open(const char* what, Open call) {
    Object* object = nullptr;
    check(call(&object), what);
    objects_.push_back(&object->fid);
    return object;
}

Port::Port(std::span<std::byte> region) {
    const Info info = find_srd();
    fi_av_attr av_attr{.type = FI_AV_TABLE};
    fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    auto* fabric =
        open<fid_fabric>("fi_fabric", [&](auto out) { return fi_fabric(info->fabric_attr, out, nullptr); });
    auto* domain =
        open<fid_domain>("fi_domain", [&](auto out) { return fi_domain(fabric, info.get(), out, nullptr); });
    open<fid_mr>("fi_mr_reg", [&](auto out) {
        return fi_mr_reg(domain, region.data(), region.size(), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, key, 0,
                         out, nullptr);
    });
    av_ = open<fid_av>("fi_av_open", [&](auto out) { return fi_av_open(domain, &av_attr, out, nullptr); });
    cq_ = open<fid_cq>("fi_cq_open", [&](auto out) { return fi_cq_open(domain, &cq_attr, out, nullptr); });
    ep_ =
        open<fid_ep>("fi_endpoint", [&](auto out) { return fi_endpoint(domain, info.get(), out, nullptr); });
    check(fi_ep_bind(ep_, &av_->fid, 0), "binding the AV");
    check(fi_ep_bind(ep_, &cq_->fid, FI_TRANSMIT | FI_RECV), "binding the CQ");
    check(fi_enable(ep_), "fi_enable");
}

Port::~Port() {
    for (; !objects_.empty(); objects_.pop_back()) fi_close(objects_.back());
}

std::array<char, 64> Port::name() const {
    std::array<char, 64> name{};
    std::size_t size = name.size();
    check(fi_getname(&ep_->fid, name.data(), &size), "fi_getname");
    return name;
}

fi_addr_t Port::insert(const std::array<char, 64>& name) {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    require(fi_av_insert(av_, name.data(), 1, &address, 0, nullptr) == 1, "fi_av_insert failed");
    return address;
}

void Port::remove(fi_addr_t address) { check(fi_av_remove(av_, &address, 1, 0), "fi_av_remove"); }

// A rank has too little under way for -FI_EAGAIN.
void* Port::post(const std::function<ssize_t(fid_ep*, void*)>& call, Handler handler) {
    void* context = reinterpret_cast<void*>(++posted_);
    check(call(ep_, context), "posting");
    handlers_.emplace(context, std::move(handler));
    return context;
}

void Port::cancel(void* context) {
    if (handlers_.contains(context)) fi_cancel(&ep_->fid, context);
}

void Port::wait(Duration longest) {
    std::array<fi_cq_tagged_entry, 64> entries;
    const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(std::max(longest, Duration{}));
    const ssize_t count =
        fi_cq_sread(cq_, entries.data(), entries.size(), nullptr, static_cast<int>(milliseconds.count()));
    if (count == -FI_EAVAIL) {
        fi_cq_err_entry error{};
        check(fi_cq_readerr(cq_, &error, 0), "fi_cq_readerr");
        handle(error);
    } else if (count != -FI_EAGAIN) {
        check(count, "fi_cq_sread");
        for (const auto& [context, flags, length, buffer, data, tag] : std::span(entries).first(count))
            handle({context, flags, length, buffer, data, tag});
    }
}

void Port::handle(const fi_cq_err_entry& entry) {
    const auto handler = handlers_.extract(entry.op_context);
    require(!handler.empty(), "an operation completed twice");
    handler.mapped()(entry);
}

}  // namespace stress
