// Upstream's efa provider drives the rings itself, so its calls are caught a layer higher. Each object that
// it opens leads to the next.
#include <dlfcn.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "detour.hpp"
#include "emulator/nic.hpp"

namespace efasim {
namespace {

void detour_object(fid& object);

struct FabricPost {
    static ssize_t call(auto original, auto... arguments) {
        const ssize_t result = original(arguments...);
        EmulatedNic::instance().after_post({});
        return result;
    }
};

// Reading a queue drives the provider, which may post.
struct FabricPoll {
    static auto call(auto original, auto... arguments) {
        EmulatedNic::instance().before_poll({});
        const auto result = original(arguments...);
        EmulatedNic::instance().before_poll({});
        return result;
    }
};

struct FabricWait {
    static auto call(auto original, auto... arguments) {
        EmulatedNic::instance().after_arming({});
        return original(arguments...);
    }
};

// For calls that open an object, or after which one may have other tables.
struct FabricChange {
    static int call(auto original, auto... arguments) {
        const int result = original(arguments...);
        if (result == 0) (follow(arguments), ...);
        return result;
    }

    static void follow(fid* object) { detour_object(*object); }
    template <class Object>
    static void follow(Object** opened) {
        detour_object((*opened)->fid);
    }
    static void follow(auto /*other*/) {}
};

void detour_endpoint(fid_ep& endpoint) {
    detour<FabricChange>(endpoint.fid.ops->bind, endpoint.fid.ops->control);
    if (fi_ops_msg* const calls = endpoint.msg) {
        detour<FabricPost>(calls->recv, calls->recvv, calls->recvmsg, calls->send, calls->sendv,
                           calls->sendmsg, calls->inject, calls->senddata, calls->injectdata);
    }
    if (fi_ops_tagged* const calls = endpoint.tagged) {
        detour<FabricPost>(calls->recv, calls->recvv, calls->recvmsg, calls->send, calls->sendv,
                           calls->sendmsg, calls->inject, calls->senddata, calls->injectdata);
    }
    if (fi_ops_rma* const calls = endpoint.rma) {
        detour<FabricPost>(calls->read, calls->readv, calls->readmsg, calls->write, calls->writev,
                           calls->writemsg, calls->inject, calls->writedata, calls->injectdata);
    }
}

void detour_object(fid& object) {
    if (object.fclass == FI_CLASS_FABRIC) {
        fi_ops_fabric& calls = *reinterpret_cast<fid_fabric&>(object).ops;
        detour<FabricChange>(calls.domain);
        detour<FabricWait>(calls.trywait);
    } else if (object.fclass == FI_CLASS_DOMAIN) {
        fi_ops_domain& calls = *reinterpret_cast<fid_domain&>(object).ops;
        detour<FabricChange>(calls.cq_open, calls.cntr_open, calls.endpoint);
    } else if (object.fclass == FI_CLASS_CQ) {
        fi_ops_cq& calls = *reinterpret_cast<fid_cq&>(object).ops;
        detour<FabricPoll>(calls.read, calls.readfrom);
        detour<FabricWait>(calls.sread, calls.sreadfrom);
    } else if (object.fclass == FI_CLASS_CNTR) {
        detour<FabricPoll>(reinterpret_cast<fid_cntr&>(object).ops->read);
    } else if (object.fclass == FI_CLASS_EP) {
        detour_endpoint(reinterpret_cast<fid_ep&>(object));
    }
}

// RTLD_NEXT does not see a libfabric that a plugin has brought in for itself alone. Before glibc 2.36 it also
// gives the oldest version, which calls us back.
decltype(&fi_fabric) libfabrics_own() {
    void* const library = ::dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return nullptr;
    void* const found = ::dlsym(library, "fi_fabric");
    ::dlclose(library);
    return reinterpret_cast<decltype(&fi_fabric)>(found);
}

}  // namespace
}  // namespace efasim

extern "C" [[gnu::visibility("default")]] int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric,
                                                        void* context) {
    const auto original = efasim::libfabrics_own();
    const int result = original ? original(attr, fabric, context) : -FI_ENOSYS;
    if (result == 0 && attr->prov_name == std::string_view("efa")) efasim::detour_object((*fabric)->fid);
    return result;
}
