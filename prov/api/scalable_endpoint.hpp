// A name, and an endpoint with a worker of its own for each index. That serves the index's transmit context
// and its receive context, and runs for as long as the scalable endpoint does.
#pragma once

#include "api/endpoint_setup.hpp"

namespace srd::api {

class ScalableEndpoint final : public DomainObject<ScalableEndpoint, fid_ep, FI_CLASS_SEP> {
public:
    ScalableEndpoint(Domain& domain, const fi_info& info, void* context);

    const fi_info& info() const { return *info_; }
    std::span<const std::unique_ptr<EndpointSetup>> setups() const { return setups_; }
    Name name() const;
    void set_name(const Address& name);
    void enable();

    // For a context's handle.
    EndpointSetup& claim(std::size_t index, EndpointSetup::Side side);
    void release(std::size_t index, EndpointSetup::Side side);

    void bind(::fid* other, std::uint64_t flags);
    void control(int command, void* argument);
    void close();

private:
    void place(const Site& site, auto open);

    InfoPointer info_;
    JobKey job_key_;
    std::vector<std::unique_ptr<EndpointSetup>> setups_;
    std::mutex mutex_;
    std::array<EndpointSetup::Sides, limits::contexts> claimed_{};
};

}  // namespace srd::api
