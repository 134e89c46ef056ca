#include "api/memory_region.hpp"

#include "api/endpoint.hpp"

namespace srd::api {
namespace {

constexpr std::uint64_t remote_access = FI_REMOTE_READ | FI_REMOTE_WRITE;

int register_attributes(fid* domain, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** result) {
    return open_object<MemoryRegion>(result, Domain::from(domain), required(attributes, "attr"), flags);
}

int register_vector(fid* domain, const iovec* parts, std::size_t count, std::uint64_t access,
                    std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** result,
                    void* context) {
    fi_mr_attr attributes{};
    attributes.mr_iov = parts;
    attributes.iov_count = count;
    attributes.access = access;
    attributes.offset = offset;
    attributes.requested_key = key;
    attributes.context = context;
    return register_attributes(domain, &attributes, flags, result);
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

MemoryRegion::MemoryRegion(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags)
    : DomainObject(domain, attributes.context), remote_(attributes.access & remote_access) {
    allow_only(flags, FI_RMA_EVENT);
    if (attributes.access & ~(remote_access | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_COLLECTIVE))
        refuse(FI_EINVAL, "the access bits 0x", std::hex, attributes.access, " include unknown ones");
    if (attributes.iov_count > 1) refuse(FI_EINVAL, "a region is one range: mr_iov_limit is 1");
    if (attributes.offset != 0) refuse(FI_EINVAL, "a region's offset must be 0");

    const iovec part = attributes.iov_count == 1 ? required(attributes.mr_iov, "mr_iov") : iovec{};
    const auto address = reinterpret_cast<std::uintptr_t>(part.iov_base);
    if (!fits_within(address, part.iov_len, UINT64_MAX))
        refuse(FI_EINVAL, "the region wraps around the end of the address space");
    if (domain.mr_mode() & FI_MR_VIRT_ADDR) first_address_ = address;
    const bool own_key = domain.mr_mode() & FI_MR_PROV_KEY;
    mem_desc = this;
    key = own_key ? FI_KEY_NOTAVAIL : attributes.requested_key;
    if (!remote_) return;

    const Region region{
        {static_cast<std::byte*>(part.iov_base), part.iov_len}, first_address_, attributes.access};
    std::optional<std::uint64_t> chosen_key =
        own_key ? std::nullopt : std::optional(attributes.requested_key);
    if (std::optional<DeviceRegion> served = domain.device().register_region(
            region.memory, region.access & FI_REMOTE_READ, region.access & FI_REMOTE_WRITE)) {
        chosen_key = DeviceKey::wrap(served->key);
        registration_ = std::move(served->registration);
    }
    const auto guard = lock();
    key = domain.core().regions().add(region, chosen_key);
}

void MemoryRegion::bind(::fid* other, std::uint64_t flags) {
    // Regions belong to the whole domain, so binding one to an endpoint changes nothing.
    if (EndpointHandle::try_from(other)) return void(EndpointHandle::within(domain(), other, "an endpoint"));
    Counter& counter = Counter::within(domain(), other, "a counter");
    allow_only(flags, FI_REMOTE_WRITE);
    domain().require_countable_rma();
    if (counter_) refuse(FI_EINVAL, "the region has a counter already");
    const auto guard = lock();
    if (remote_) domain().core().regions().observe(key, *counter.core());
    counter_ = Use(counter);
}

void MemoryRegion::control(int command, void* argument) {
    if (command == FI_ENABLE) return;                     // it is live from the start
    if (command == FI_REFRESH && !registration_) return;  // no page is pinned
    if (command != FI_GET_RAW_MR) return Object::control(command, argument);
    const auto& raw = required(static_cast<struct fi_mr_raw_attr*>(argument), "arg");
    allow_only(raw.flags, 0);
    if (std::exchange(required(raw.key_size, "key_size"), sizeof key) < sizeof key)
        refuse(FI_ETOOSMALL, "a raw key takes ", sizeof key, " bytes");
    std::memcpy(&required(raw.raw_key, "raw_key"), &key, sizeof key);
    required(raw.base_addr, "base_addr") = first_address_;
}

void MemoryRegion::close() {
    const auto guard = lock();
    if (remote_) domain().core().close_region(key);
}

void map_raw_key(const struct fi_mr_map_raw& mapping) {
    allow_only(mapping.flags, 0);
    if (mapping.key_size != sizeof(std::uint64_t)) refuse(FI_EINVAL, "a raw key has 8 bytes");
    std::memcpy(&required(mapping.key, "key"), &required(mapping.raw_key, "raw_key"), sizeof(std::uint64_t));
}

}  // namespace srd::api
