#include "api/info.hpp"

#include "api/address_format.hpp"
#include "api/compat.hpp"
#include "api/domain.hpp"
#include "api/hints.hpp"
#include "api/limits.hpp"
#include "api/nic.hpp"
#include "base/log.hpp"

namespace srd::api {
namespace {

char* heap_string(const std::string& text) {
    return static_cast<char*>(heap_copy(text.c_str(), text.size() + 1));
}

void set_address(void*& field, std::size_t& size, const AddressFormat::Encoded& encoded) {
    field = heap_copy(encoded.storage.data(), encoded.size);
    size = encoded.size;
}

PlacementHints read_placement_hints(const char* node, const char* service, std::uint64_t flags,
                                    const fi_info* hints, const AddressFormat& format) {
    PlacementHints wanted{.family = format.family(), .needs_ip = node || service || !format.is_native()};
    if (hints) {
        wanted.source = format.decode_given(hints->src_addr, hints->src_addrlen);
        wanted.destination = format.decode_given(hints->dest_addr, hints->dest_addrlen);
        if (const fi_domain_attr* domain = hints->domain_attr) {
            const Domain* open = domain->domain ? Domain::try_from(&domain->domain->fid) : nullptr;
            wanted.domain_name = open ? open->placement().name.c_str() : domain->name;
        }
    }
    if (!node && !service) return wanted;
    const bool local = flags & FI_SOURCE;
    const std::optional<Address>& other_end = local ? wanted.destination : wanted.source;
    const Family family = other_end ? family_of(other_end->gid) : wanted.family;
    const Place place =
        resolve_host(node || local ? node : "localhost", service, family, flags & FI_NUMERICHOST);
    (local ? wanted.source : wanted.destination) = address_at(place);
    return wanted;
}

void check_handles(const fi_info& hints) {
    const fi_fabric_attr* fabric = hints.fabric_attr;
    const fi_domain_attr* domain = hints.domain_attr;
    if (hints.handle || (fabric && fabric->name && std::string_view(fabric->name) != provider_name) ||
        (fabric && fabric->fabric && !Fabric::try_from(&fabric->fabric->fid)) ||
        (domain && domain->domain && !Domain::try_from(&domain->domain->fid)))
        refuse(FI_ENODATA, "the hints name another provider's fabric, domain or handle");
}

void place(fi_info& info, const Placement& placement, const PlacementHints& wanted,
           const AddressFormat& format) {
    info.addr_format = format.number();
    set_address(info.src_addr, info.src_addrlen, format.encode(placement.source));
    if (wanted.destination)
        set_address(info.dest_addr, info.dest_addrlen, format.encode(*wanted.destination));
    info.fabric_attr->name = heap_string(provider_name);
    info.domain_attr->name = heap_string(placement.name);
    info.nic = make_nic(placement.nic);
}

// Open MPI shares one domain between components that offer different modes, and each must learn the true one.
void describe_open_domain(fi_domain_attr& answer, const fi_domain_attr& hints) {
    const int mr_mode = Domain::from(hints.domain).mr_mode();
    if (((mr_mode & ~answer.mr_mode) & basic_mr_mode) || ((mr_mode ^ answer.mr_mode) & FI_MR_HMEM))
        refuse(FI_ENODATA, "the open domain has a memory registration mode that the hints do not allow");
    answer.domain = hints.domain;
    answer.mr_mode = mr_mode;
}

std::vector<InfoPointer> list_entries(std::uint32_t api_version, const char* node, const char* service,
                                      std::uint64_t flags, const fi_info* hints) {
    std::vector<fi_ep_type> types;
    for (const fi_ep_type type : {FI_EP_RDM, FI_EP_DGRAM}) {
        try {
            answer_hints(type, hints, api_version);
            types.push_back(type);
        } catch (const Error& error) {
            log::info(type == FI_EP_RDM ? "no RDM entry: " : "no DGRAM entry: ", error.what());
        }
    }
    if (types.empty()) return {};
    if (hints) check_handles(*hints);

    const Settings settings = Settings::from_environment();
    const AddressFormat format(hints ? hints->addr_format : std::uint32_t{FI_FORMAT_UNSPEC});
    const PlacementHints wanted = read_placement_hints(node, service, flags, hints, format);
    const std::vector<Placement> placements = list_placements(settings, wanted);
    std::vector<InfoPointer> entries;
    for (const fi_ep_type type : types) {
        for (const Placement& placement : placements) {
            fi_info& info = *entries.emplace_back(answer_hints(type, hints, api_version));
            place(info, placement, wanted, format);
            if (hints && hints->fabric_attr) info.fabric_attr->fabric = hints->fabric_attr->fabric;
            if (hints && hints->domain_attr && hints->domain_attr->domain)
                describe_open_domain(*info.domain_attr, *hints->domain_attr);
        }
    }
    return entries;
}

}  // namespace

int get_info(std::uint32_t api_version, const char* node, const char* service, std::uint64_t flags,
             const fi_info* hints, fi_info** result) {
    // Otherwise ofi_rxd would stack on our DGRAM endpoint, and be listed ahead of us.
    if (flags & compat::core_provider_only) return -FI_ENODATA;
    std::vector<InfoPointer> entries = list_entries(api_version, node, service, flags, hints);
    for (InfoPointer& entry : entries) {
        *result = entry.release();
        result = &(*result)->next;
    }
    return entries.empty() ? -FI_ENODATA : 0;
}

}  // namespace srd::api
