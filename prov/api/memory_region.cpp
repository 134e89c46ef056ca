#include "api/memory_region.hpp"

#include <fcntl.h>

#include "api/auth_key.hpp"
#include "api/compat.hpp"
#include "api/endpoint.hpp"
#include "api/scalable_endpoint.hpp"
#include "base/log.hpp"
#include "memory/pinnable.hpp"

namespace srd::api {
namespace {

constexpr std::uint64_t remote_access = FI_REMOTE_READ | FI_REMOTE_WRITE;

int register_attributes(fid* domain, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** result) {
    Domain& owner = Domain::from(domain);
    const fi_mr_attr& own = required(attributes, "attr");
    MemoryRegion* base = nullptr;
    if (auto* const given = compat::mr_base_mr.get<fid_mr*>(attributes, owner.api_version())) {
        if (flags & compat::mr_dmabuf) refuse(FI_EINVAL, "a dma-buf cannot be part of another region");
        base = &MemoryRegion::within(owner, &given->fid, "a region");
    }
    return open_object<MemoryRegion>(result, owner, own, flags, Heap{}, base);
}

fi_mr_attr attributes_of(const iovec* parts, std::size_t count, std::uint64_t access, std::uint64_t offset,
                         std::uint64_t key, void* context) {
    fi_mr_attr attributes{};
    attributes.mr_iov = parts;
    attributes.iov_count = count;
    attributes.access = access;
    attributes.offset = offset;
    attributes.requested_key = key;
    attributes.context = context;
    return attributes;
}

int register_vector(fid* domain, const iovec* parts, std::size_t count, std::uint64_t access,
                    std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** result,
                    void* context) {
    if (flags & compat::mr_dmabuf) refuse(FI_EBADFLAGS, "only fi_mr_regattr takes a dma-buf");
    return open_object<MemoryRegion>(result, Domain::from(domain),
                                     attributes_of(parts, count, access, offset, key, context), flags);
}

template <bool mapped>
int open_heap(fid_domain* domain, std::size_t size, std::uint64_t access, std::uint64_t key,
              std::uint64_t flags, void** base, fid_mr** result, void* context) {
    Domain& owner = Domain::checked_from(&required(domain, "domain").fid, "a domain");
    required(base, "base");
    allow_only(flags, FI_RMA_EVENT);
    Heap heap = mapped ? Heap{.mapped = std::make_shared<MappedHeap>(size)} : Heap{map_huge_pages(size)};
    const iovec memory{(mapped ? heap.mapped->memory() : heap.unshared.bytes()).data(), size};
    open_object<MemoryRegion>(result, owner, attributes_of(&memory, 1, access, 0, key, context), flags,
                              std::move(heap));
    *base = memory.iov_base;
    return 0;
}

struct Extent {
    iovec memory{};
    std::optional<DmaBuffer> buffer;
    Mapping mapping;  // of a dma-buf that the program has not mapped
};

Extent extent_of(const fi_mr_attr& attributes, std::uint64_t flags) {
    if (attributes.iov_count > 1) refuse(FI_EINVAL, "a region is one range: mr_iov_limit is 1");
    if (attributes.iov_count == 0) return {};
    const iovec& first = required(attributes.mr_iov, "mr_iov");
    if (!(flags & compat::mr_dmabuf)) return {first};
    const auto& given = reinterpret_cast<const compat::MrDmabuf&>(first);  // they share a union
    if (::fcntl(given.fd, F_GETFD) < 0) refuse(FI_EINVAL, "the dma-buf's descriptor is not open");
    if (!given.base_addr && given.len > 0) {
        if ((attributes.access & ~remote_access) || attributes.iface != FI_HMEM_SYSTEM)
            refuse(FI_EINVAL, "without its base_addr, a dma-buf must be host memory that only peers access");
        if (!fits_within(given.offset, given.len, UINT64_MAX))
            refuse(FI_EINVAL, "the dma-buf's range wraps around");
        Mapping mapping(given.offset + given.len, given.fd);
        return {{mapping.as<std::byte>() + given.offset, given.len},
                DmaBuffer{given.fd, given.offset},
                std::move(mapping)};
    }
    return {{reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(given.base_addr) + given.offset),
             given.len},
            DmaBuffer{given.fd, given.offset}};
}

// Only FI_MR_ALLOCATED promises that the pages stay the same. The rest asks whether its descriptor will be
// used.
bool is_worth_pinning(const Domain& domain, const Region& region) {
    if (!(domain.mr_mode() & FI_MR_ALLOCATED)) return false;
    if (region.owner->accelerator) return true;
    const bool only_for_peers = region.access != 0 && (region.access & ~remote_access) == 0;
    return !only_for_peers && domain.trusts_descriptors();
}

// By the receiver of a long message, or by the device as it copies.
bool is_read_by_rdma(const Region& region) {
    return region.owner->accelerator || region.access == 0 ||
           (region.access & (FI_SEND | FI_WRITE | FI_REMOTE_READ));
}

int register_buffer(fid* domain, const void* buffer, std::size_t size, std::uint64_t access,
                    std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** result,
                    void* context) {
    const iovec part{const_cast<void*>(buffer), size};
    return register_vector(domain, &part, 1, access, offset, key, flags, result, context);
}

}  // namespace

constinit fi_ops_mr registration_ops{
    .size = sizeof(fi_ops_mr),
    .reg = guarded<register_buffer>,
    .regv = guarded<register_vector>,
    .regattr = guarded<register_attributes>,
};

constinit fi_srd_ops_heap heap_ops{.size = sizeof(fi_srd_ops_heap),
                                   .open = guarded<open_heap<false>>,
                                   .open_mapped = guarded<open_heap<true>>};

MemoryRegion::MemoryRegion(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags, Heap heap,
                           MemoryRegion* base)
    : DomainObject(domain, attributes.context),
      heap_(std::move(heap)),
      remote_(attributes.access & remote_access) {
    allow_only(flags, FI_RMA_EVENT | compat::mr_dmabuf | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY);
    if (attributes.access & ~(remote_access | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_COLLECTIVE))
        refuse(FI_EINVAL, "the access bits 0x", std::hex, attributes.access, " include unknown ones");
    if (domain.has_own_key() || !auth_key_of(attributes, domain.api_version()).empty())
        job_key_ = job_key_of(attributes, domain.api_version(), domain.job_key());
    if (attributes.offset != 0) refuse(FI_EINVAL, "a region's offset must be 0");
    auto [memory, buffer, mapping] = extent_of(attributes, flags);
    const auto address = reinterpret_cast<std::uintptr_t>(memory.iov_base);
    if (!fits_within(address, memory.iov_len, UINT64_MAX))
        refuse(FI_EINVAL, "the region wraps around the end of the address space; check its length");
    if (domain.mr_mode() & FI_MR_VIRT_ADDR)
        first_address_ = address - reinterpret_cast<std::uintptr_t>(mapping.as<std::byte>());
    own_mapping_ = std::move(mapping);

    const MutableBytes bytes = memory_ = {static_cast<std::byte*>(memory.iov_base), memory.iov_len};
    if (base) {
        if (!base->contains(memory)) refuse(FI_EINVAL, "the region does not lie within its base_mr");
        base_ = Use(*base);
        owner_.accelerator = base->owner_.accelerator;
    }
    // fi_mr(3): without FI_HMEM, `iface` is not looked at.
    if (!base && (domain.mr_mode() & FI_MR_HMEM) && attributes.iface != FI_HMEM_SYSTEM &&
        !(flags & FI_HMEM_HOST_ALLOC))
        find_accelerator(attributes, bytes);
    mem_desc = &owner_;

    Region region{bytes, first_address_, attributes.access, &owner_};
    region.heap = heap_.mapped.get();
    region.job_key = job_key_ ? &*job_key_ : nullptr;
    if (remote_ && !owner_.accelerator && !region.heap)
        region.mapping =
            &mapping_.emplace(region.memory, region.access & FI_REMOTE_WRITE ? Touch::write : Touch::read);
    std::optional<std::uint64_t> chosen_key;
    if (!(domain.mr_mode() & FI_MR_PROV_KEY)) chosen_key = attributes.requested_key;
    if (remote_ && chosen_key == FI_KEY_NOTAVAIL)
        refuse(FI_EKEYREJECTED, "FI_KEY_NOTAVAIL cannot be a region's key");
    if (!region.memory.empty()) register_with_device(region, buffer);
    if (served_) chosen_key = DeviceKey::wrap(served_->remote_key, served_->displacement, owner_.accelerator);
    key = remote_ ? domain.regions().add(region, chosen_key) : chosen_key.value_or(FI_KEY_NOTAVAIL);
}

bool MemoryRegion::contains(const iovec& range) const {
    const auto offset =
        reinterpret_cast<std::uintptr_t>(range.iov_base) - reinterpret_cast<std::uintptr_t>(memory_.data());
    return fits_within(offset, range.iov_len, memory_.size());
}

// Host memory that the driver has pinned is the CPU's like any other.
void MemoryRegion::find_accelerator(const fi_mr_attr& attributes, MutableBytes memory) {
    Accelerator& accelerator = domain().accelerators().open(attributes.iface, attributes.device.cuda);
    if (!memory.empty() && accelerator.is_host_memory(memory.data()) &&
        accelerator.is_host_memory(&memory.back()))
        return;
    owner_.accelerator = &accelerator;
    accelerator.share_with_device(memory);
}

// The protocol serves a region that the device does not, and copies or registers a buffer that is not
// registered here.
void MemoryRegion::register_with_device(const Region& region, std::optional<DmaBuffer> buffer) {
    if (owner_.accelerator && !domain().settings().peer_to_peer) return;
    if (own_mapping_.as<std::byte>()) return;  // a device would take its addresses for ours
    Device& device = domain().device();
    // A device would serve whoever knows the memory key.
    const bool for_all = !job_key_ || job_key_ == domain().job_key();
    Registrar* const serving = remote_ && for_all ? device.region_registrar() : nullptr;
    Registrar* const local = is_worth_pinning(domain(), region) ? device.local_registrar() : nullptr;
    if (!serving && !local) return;
    const Pinnable memory(region.memory, owner_.accelerator, buffer);
    const auto pin_for_requests = [&](Rights rights) {
        try {
            owner_.registration = memory.pin(*local, rights);
        } catch (const Error& error) {
            log::info("a region's descriptor will save no copy, since ", error.what());
        }
        return owner_.registration;
    };

    // One registration does for both, unless the strict AH rule keeps them in two protection domains, or the
    // device must read what peers may not.
    const Rights remote{.remote_read = (region.access & FI_REMOTE_READ) != 0,
                        .remote_write = (region.access & FI_REMOTE_WRITE) != 0};
    const bool shared = local == serving && (remote.remote_read || !owner_.accelerator);
    if (shared) served_ = pin_for_requests({true, remote.remote_read, remote.remote_write});
    if (serving && !served_) served_ = memory.pin(*serving, remote);
    if (local && !shared) pin_for_requests({.local_write = true, .remote_read = is_read_by_rdma(region)});
    if (!owner_.registration) return;
    owner_.lifetime = std::make_shared<char>();
    if (owner_.accelerator && owner_.accelerator->calls_driver()) owner_.device = device.copy_engine();
}

void MemoryRegion::bind(::fid* other, std::uint64_t flags) {
    // Regions belong to the whole domain, so binding one to an endpoint changes nothing.
    if (EndpointHandle::try_from(other)) return void(EndpointHandle::within(domain(), other, "an endpoint"));
    if (ScalableEndpoint::try_from(other))
        return void(ScalableEndpoint::within(domain(), other, "an endpoint"));
    CounterHandle& counter = CounterHandle::within(domain(), other, "a counter");
    allow_only(flags, FI_REMOTE_WRITE);
    domain().require_countable_rma(FI_ENOSYS);
    if (counter_) refuse(FI_EINVAL, "the region has a counter already");
    if (remote_ && flags != 0) {
        if (heap_.mapped) heap_.mapped->withdraw();  // a peer's own stores could not be counted
        counter.allow_remote_writes();
        domain().workers().pause(nullptr, [&] { domain().regions().observe(key, *counter.core()); });
    }
    counter_ = Use(counter);
}

void MemoryRegion::control(int command, void* argument) {
    if (command == FI_ENABLE) return;  // it is live from the start
    if (command == FI_REFRESH && !served_)
        return refresh(required(static_cast<const fi_mr_modify*>(argument), "arg"));
    if (command != FI_GET_RAW_MR) return Object::control(command, argument);
    const auto& raw = required(static_cast<struct fi_mr_raw_attr*>(argument), "arg");
    allow_only(raw.flags, 0);
    if (std::exchange(required(raw.key_size, "key_size"), sizeof key) < sizeof key)
        refuse(FI_ETOOSMALL, "a raw key takes ", sizeof key, " bytes");
    std::memcpy(&required(raw.raw_key, "raw_key"), &key, sizeof key);
    required(raw.base_addr, "base_addr") = first_address_;
}

// For a region whose key names no pinned page.
void MemoryRegion::refresh(const fi_mr_modify& change) {
    allow_only(change.flags, 0);
    for (std::size_t index = 0; index < change.attr.iov_count; ++index) {
        if (!contains((&required(change.attr.mr_iov, "iov"))[index]))
            refuse(FI_EINVAL, "a range to refresh lies outside the region");
    }
    if (!owner_.registration) return;
    if (owner_.accelerator) refuse(FI_ENOSYS, "accelerator memory cannot be refreshed; register it again");
    SharedRegistration other = domain().device().local_registrar()->register_memory(
        owner_.registration->memory, {.local_write = true, .remote_read = owner_.registration->remote_read});
    domain().workers().pause(nullptr, [&] { owner_.registration.swap(other); });
}

void MemoryRegion::close() {
    if (heap_.mapped) heap_.mapped->withdraw();
    const RegionTable::Removed kept = remote_ ? domain().regions().remove(key) : RegionTable::Removed{};
    domain().revoke(owner_);
    served_.reset();  // these before the owner's lifetime
    owner_.registration.reset();
}

void map_raw_key(const struct fi_mr_map_raw& mapping) {
    allow_only(mapping.flags, 0);
    if (mapping.key_size != sizeof(std::uint64_t)) refuse(FI_EINVAL, "a raw key has 8 bytes");
    std::memcpy(&required(mapping.key, "key"), &required(mapping.raw_key, "raw_key"), sizeof(std::uint64_t));
}

}  // namespace srd::api
