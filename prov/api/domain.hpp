#pragma once

#include <rdma/fi_domain.h>

#include "api/accelerators.hpp"
#include "api/address_format.hpp"
#include "api/compat.hpp"
#include "api/event_queue.hpp"
#include "api/limits.hpp"
#include "device/registry.hpp"
#include "progress/worker_group.hpp"

namespace srd::api {

class SharedReceiveContext;

class Domain final : public Object<Domain, fid_domain, FI_CLASS_DOMAIN> {
public:
    Domain(Fabric& fabric, const fi_info& info, void* context);

    // One that the program has opened, rather than a passive endpoint.
    void list() { listed_.emplace(*this); }
    Fabric& fabric() const { return *fabric_; }
    const Settings& settings() const { return settings_; }
    RegionTable& regions() { return regions_; }
    progress::WorkerGroup& workers() { return workers_; }
    std::uint32_t api_version() const { return fabric_->api_version; }
    const AddressFormat& address_format() const { return address_format_; }
    const Placement& placement() const { return placement_; }
    Device& device() const { return *device_; }
    Accelerators& accelerators() { return accelerators_; }
    int mr_mode() const { return given_mr_mode_ == compat::mr_basic ? basic_mr_mode : given_mr_mode_; }
    int given_mr_mode() const { return given_mr_mode_; }
    // Older programs may leave a descriptor unset.
    bool trusts_descriptors() const { return (mr_mode() & FI_MR_HMEM) || api_version() >= FI_VERSION(1, 22); }
    fi_av_type av_type() const { return av_type_; }
    const JobKey& job_key() const { return job_key_; }
    // Whether the program gave that, which then also guards its regions.
    bool has_own_key() const { return has_own_key_; }
    std::uint32_t traffic_class() const { return traffic_class_; }
    // For endpoints that have none of their own.
    EventQueue* event_queue() const { return events_.get(); }

    void add(SharedReceiveContext& context);
    void remove(SharedReceiveContext& context);
    // Afterwards nothing touches the region's memory.
    void revoke(const MemoryOwner& region);

    // Throws if the device does RMA behind our back.
    void require_countable_rma(int error) const {
        if (device_->region_registrar())
            refuse(error, "to count remote accesses, open the domain with FI_RMA_EVENT");
    }

    bool ours_to_close() const { return !workers_.inherited(); }
    void bind(::fid* other, std::uint64_t flags);
    void control(int command, void* argument);
    void* open_ops(std::string_view name);
    void set_ops(std::string_view name, void* operations);

private:
    Use<Fabric> fabric_;
    Settings settings_;
    RegionTable regions_;
    progress::WorkerGroup workers_;
    AddressFormat address_format_;
    int given_mr_mode_;
    Placement placement_;
    std::unique_ptr<Device> device_;
    fi_av_type av_type_;
    JobKey job_key_;
    bool has_own_key_;
    std::uint32_t traffic_class_;
    Accelerators accelerators_;
    Use<EventQueue> events_;
    std::mutex shared_receives_mutex_;
    std::vector<SharedReceiveContext*> shared_receives_;
    std::optional<Listed<Domain>> listed_;
};

// An object that is opened on a domain.
template <class Self, class Fid, std::size_t fid_class>
class DomainObject : public Object<Self, Fid, fid_class> {
public:
    Domain& domain() const { return *domain_; }
    bool ours_to_close() const { return domain_->ours_to_close(); }

    // For an argument, which must be of this class and of that domain.
    static Self& within(const Domain& domain, ::fid* object, const char* expected) {
        Self& self = Self::checked_from(object, expected);
        if (&self.domain() != &domain) refuse(FI_EINVAL, "the argument is ", expected, " of another domain");
        return self;
    }

protected:
    DomainObject(Domain& domain, void* context) : Object<Self, Fid, fid_class>(context), domain_(domain) {}

private:
    Use<Domain> domain_;
};

}  // namespace srd::api
