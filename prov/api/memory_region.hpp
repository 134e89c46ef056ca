#pragma once

#include <rdma/fi_ext_srd.h>

#include "api/counter.hpp"
#include "api/domain.hpp"
#include "memory/huge_mapping.hpp"
#include "memory/mapped_heap.hpp"

namespace srd::api {

// The memory that a region owns, if any.
struct Heap {
    Mapping unshared;
    std::shared_ptr<MappedHeap> mapped;
};

class MemoryRegion final : public DomainObject<MemoryRegion, fid_mr, FI_CLASS_MR> {
public:
    // With a base, it is part of that region.
    MemoryRegion(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags, Heap heap = {},
                 MemoryRegion* base = nullptr);

    void bind(::fid* other, std::uint64_t flags);
    void control(int command, void* argument);
    void close();

private:
    void find_accelerator(const fi_mr_attr& attributes, MutableBytes memory);
    void register_with_device(const Region& region, std::optional<DmaBuffer> buffer);
    void refresh(const fi_mr_modify& change);
    bool contains(const iovec& range) const;

    Heap heap_;
    Mapping own_mapping_;
    Use<MemoryRegion> base_;
    MutableBytes memory_;
    std::optional<JobKey> job_key_;
    std::uint64_t first_address_ = 0;
    bool remote_;  // only then has it a key in the table
    MemoryOwner owner_;
    std::optional<MappingCheck> mapping_;
    SharedRegistration served_;  // by which the device serves peers, if it does
    Use<CounterHandle> counter_;
};

extern fi_ops_mr registration_ops;
extern fi_srd_ops_heap heap_ops;

// A raw key is the key's own 8 bytes.
void map_raw_key(const struct fi_mr_map_raw& mapping);

}  // namespace srd::api
