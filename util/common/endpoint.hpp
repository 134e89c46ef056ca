// An endpoint of srd, opened through libfabric as a job would open it.
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <memory>

#include "common/failure.hpp"
#include "device/name.hpp"

namespace tool {

class ToolEndpoint {
public:
    static constexpr std::uint32_t api_version = FI_VERSION(1, 17);

    static void check(ssize_t result, const std::string& call) {
        if (result < 0)
            throw ExitError(Exit::unavailable, call + ": " + fi_strerror(static_cast<int>(-result)));
    }

    ToolEndpoint() {
        const Owned<fi_info> hints(fi_allocinfo());
        if (!hints) throw std::bad_alloc();
        hints->fabric_attr->prov_name = strdup("srd");
        hints->ep_attr->type = FI_EP_RDM;
        hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
        fi_av_attr av_attr{.type = FI_AV_TABLE};
        fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
        open(info_, "fi_getinfo",
             [&](auto out) { return fi_getinfo(api_version, nullptr, nullptr, 0, hints.get(), out); });
        open(fabric_, "fi_fabric", [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
        open(domain_, "fi_domain",
             [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
        open(av_, "fi_av_open", [&](auto out) { return fi_av_open(domain_.get(), &av_attr, out, nullptr); });
        open(cq_, "fi_cq_open", [&](auto out) { return fi_cq_open(domain_.get(), &cq_attr, out, nullptr); });
        open(ep_, "fi_endpoint",
             [&](auto out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
        check(fi_ep_bind(ep(), &av_->fid, 0), "fi_ep_bind");
        check(fi_ep_bind(ep(), &cq_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
        check(fi_enable(ep()), "fi_enable");
    }

    const fi_info& info() const { return *info_; }
    fid_ep* ep() const { return ep_.get(); }
    fid_cq* cq() const { return cq_.get(); }

    srd::Name name() const {
        srd::Name::Encoded name{.size = srd::Name::scalable_size};
        check(fi_getname(&ep_->fid, name.storage.data(), &name.size), "fi_getname");
        const std::optional<srd::Name> decoded = srd::Name::decode(name.storage);
        if (!decoded)
            throw ExitError(Exit::unavailable, "the provider is of another release than this program");
        return *decoded;
    }

    // FI_ADDR_NOTAVAIL if the name is refused.
    fi_addr_t insert(const srd::Name& peer) {
        fi_addr_t index = FI_ADDR_NOTAVAIL;
        return fi_av_insert(av_.get(), peer.encode().storage.data(), 1, &index, 0, nullptr) == 1
                   ? index
                   : FI_ADDR_NOTAVAIL;
    }

private:
    struct Close {
        void operator()(fi_info* info) const { fi_freeinfo(info); }
        void operator()(auto* object) const { fi_close(&object->fid); }
    };
    template <typename Object>
    using Owned = std::unique_ptr<Object, Close>;

    template <typename Object, typename Call>
    static void open(Owned<Object>& owner, const char* name, Call call) {
        Object* object = nullptr;
        check(call(&object), name);
        owner.reset(object);
    }

    Owned<fi_info> info_;
    Owned<fid_fabric> fabric_;
    Owned<fid_domain> domain_;
    Owned<fid_av> av_;
    Owned<fid_cq> cq_;
    Owned<fid_ep> ep_;
};

}  // namespace tool
