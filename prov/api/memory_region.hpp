#pragma once

#include "api/counter.hpp"
#include "api/domain.hpp"

namespace srd::api {

class MemoryRegion final : public DomainObject<MemoryRegion, fid_mr, FI_CLASS_MR> {
public:
    MemoryRegion(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags);

    void bind(::fid* other, std::uint64_t flags);
    void control(int command, void* argument);
    void close();

private:
    std::uint64_t first_address_ = 0;
    bool remote_;  // only then has it a key in the table
    DeviceResource registration_;
    Use<Counter> counter_;
};

extern fi_ops_mr registration_ops;

// A raw key is the key's own 8 bytes.
void map_raw_key(const struct fi_mr_map_raw& mapping);

}  // namespace srd::api
