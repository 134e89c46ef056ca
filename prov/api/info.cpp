#include "api/info.hpp"

#include "api/address_format.hpp"
#include "api/compat.hpp"
#include "api/domain.hpp"
#include "api/hints.hpp"
#include "api/limits.hpp"
#include "api/nic.hpp"
#include "api/passive_endpoint.hpp"
#include "base/log.hpp"

namespace srd::api {
namespace {

char* heap_string(const std::string& text) {
    return static_cast<char*>(heap_copy(text.c_str(), text.size() + 1));
}

// What fi_getinfo needs of an open domain, which may close meanwhile.
struct OpenDomain {
    fid_domain* handle;
    std::string name;
    std::uint32_t address_format;
    Family family;
    int mr_mode;
    bool spreads;
};

// The program then has the hook's objects, and not ours.
bool has_hooks() {
    const char* const hooks = std::getenv("FI_HOOK");
    return hooks && *hooks;
}

// Then they may be an earlier entry of ours, whose fabric and domain have closed since.
bool names_our_fabric(const fi_fabric_attr* fabric) {
    return fabric && fabric->name && std::string_view(fabric->name) == provider_name;
}

// A hook gives our domain its own as the context.
std::optional<OpenDomain> find_named_domain(const fi_info* hints) {
    fid_domain* const named = hints && hints->domain_attr ? hints->domain_attr->domain : nullptr;
    std::optional<OpenDomain> found;
    const auto describe = [&](const Domain& open) {
        if (&open != named && !(has_hooks() && open.fid.context == named)) return false;
        found = {named,
                 open.placement().name,
                 open.address_format().number(),
                 family_of(open.placement().address.gid),
                 open.given_mr_mode(),
                 leaves_choice(open.placement().source)};
        return true;
    };
    if (named && !Listed<Domain>::any(describe) && !names_our_fabric(hints->fabric_attr))
        refuse(FI_ENODATA, "the hints name no open domain of srd");
    return found;
}

// Null if the hints name no open one.
fid_fabric* find_named_fabric(const fi_fabric_attr& fabric) {
    const bool is_open = fabric.fabric && Listed<Fabric>::any([&](const Fabric& open) {
                             return &open == fabric.fabric || has_hooks();
                         });
    if (!names_our_fabric(&fabric) && (fabric.name || (fabric.fabric && !is_open)))
        refuse(FI_ENODATA, "the hints name another provider's fabric");
    if (fabric.prov_version > FI_VERSION(SRD_VERSION_MAJOR, SRD_VERSION_MINOR))
        refuse(FI_ENODATA, "the hints ask for a later version of srd");
    return is_open ? fabric.fabric : nullptr;
}

AddressFormat choose_format(const fi_info* hints, const std::optional<OpenDomain>& domain) {
    const std::uint32_t wanted = hints ? hints->addr_format : std::uint32_t{FI_FORMAT_UNSPEC};
    if (domain && wanted != FI_FORMAT_UNSPEC && wanted != domain->address_format)
        refuse(FI_ENODATA, "the open domain has another address format than the hints");
    return AddressFormat(domain ? domain->address_format : wanted);
}

PlacementHints read_placement_hints(const char* node, const char* service, std::uint64_t flags,
                                    const fi_info* hints, const AddressFormat& format,
                                    const std::optional<OpenDomain>& domain) {
    const bool has_place = node || service, local = flags & FI_SOURCE;
    PlacementHints wanted{.family = domain && !format.is_native() ? domain->family : format.family(),
                          .needs_ip = has_place || !format.is_native(),
                          .has_socket_addresses = !format.is_native(),
                          // A program that asks for no capability is only looking.
                          .wants_every_interface = !hints || hints->caps == 0};
    if (hints) {
        if (!(has_place && local)) wanted.source = format.decode_given(hints->src_addr, hints->src_addrlen);
        if (!has_place || local)
            wanted.destination = format.decode_given(hints->dest_addr, hints->dest_addrlen);
        if (hints->domain_attr) wanted.domain_name = hints->domain_attr->name;
        if (domain && !wanted.domain_name) wanted.domain_name = domain->name.c_str();
        if (const PassiveEndpoint* passive = PassiveEndpoint::try_from(hints->handle))
            wanted.source = passive->name();
    }
    if (has_place) {
        const std::optional<Name>& other_end = local ? wanted.destination : wanted.source;
        const Family family = other_end ? family_of(other_end->first.gid) : wanted.family;
        (local ? wanted.source : wanted.destination) = resolve_address(
            node || local ? node : "localhost", service, family, node && (flags & FI_NUMERICHOST));
    }
    wanted.spreads = format.is_native() && (wanted.source ? leaves_choice(*wanted.source)
                                            : domain      ? domain->spreads
                                                          : !wanted.domain_name);
    return wanted;
}

void place(fi_info& info, const Placement& placement, const PlacementHints& wanted,
           const AddressFormat& format) {
    info.addr_format = format.number();
    format.store(placement.source, info.src_addr, info.src_addrlen);
    if (wanted.destination) format.store(*wanted.destination, info.dest_addr, info.dest_addrlen);
    info.fabric_attr->name = heap_string(provider_name);
    info.domain_attr->name = heap_string(placement.name);
    info.nic = make_nic(placement.nic);
}

// Open MPI shares one domain between components that offer different modes, and each must learn the true one.
void describe_open_domain(fi_domain_attr& answer, const OpenDomain& domain) {
    const auto bits = [](int mode) { return mode == compat::mr_basic ? basic_mr_mode : mode; };
    if ((bits(domain.mr_mode) & ~bits(answer.mr_mode) & basic_mr_mode) ||
        ((domain.mr_mode ^ answer.mr_mode) & FI_MR_HMEM))
        refuse(FI_ENODATA, "the open domain has a memory registration mode that the hints do not allow");
    answer.domain = domain.handle;
    answer.mr_mode = answer.mr_mode == domain.mr_mode ? domain.mr_mode : bits(domain.mr_mode);
}

// The first that are open, and that the entry describes.
void refer_to_open_objects(fi_info& info) {
    if (has_hooks()) return;
    fi_domain_attr& attributes = *info.domain_attr;
    Listed<Domain>::any([&](const Domain& open) {
        if (!attributes.domain && open.placement().name == attributes.name &&
            open.address_format().number() == info.addr_format && open.given_mr_mode() == attributes.mr_mode)
            attributes.domain = const_cast<Domain*>(&open);
        return attributes.domain != nullptr;
    });
    Listed<Fabric>::any([&](const Fabric& open) {
        if (!info.fabric_attr->fabric) info.fabric_attr->fabric = const_cast<Fabric*>(&open);
        return true;
    });
}

std::vector<InfoPointer> list_entries(std::uint32_t api_version, const char* node, const char* service,
                                      std::uint64_t flags, const fi_info* hints) {
    std::vector<fi_ep_type> types;
    for (const auto& [type, name] :
         {std::pair{FI_EP_RDM, "RDM"}, {FI_EP_DGRAM, "DGRAM"}, {FI_EP_MSG, "MSG"}}) {
        try {
            if (hints && hints->handle && (type != FI_EP_MSG || !PassiveEndpoint::try_from(hints->handle)))
                refuse(FI_ENODATA,
                       "the hints' handle must be a passive endpoint of srd, and then they get FI_EP_MSG");
            answer_hints(type, hints, api_version);
            types.push_back(type);
        } catch (const Error& error) {
            log::info("no ", name, " entry: ", error.what());
        }
    }
    if (types.empty()) return {};
    fid_fabric* const fabric = hints && hints->fabric_attr ? find_named_fabric(*hints->fabric_attr) : nullptr;
    const std::optional<OpenDomain> domain = find_named_domain(hints);

    const Settings settings = Settings::from_environment();
    const AddressFormat format = choose_format(hints, domain);
    const PlacementHints wanted = read_placement_hints(node, service, flags, hints, format, domain);
    const std::vector<Placement> placements = list_placements(settings, wanted);
    std::vector<InfoPointer> entries;
    for (const fi_ep_type type : types) {
        for (const Placement& placement : placements) {
            fi_info& info = *entries.emplace_back(answer_hints(type, hints, api_version));
            place(info, placement, wanted, format);
            info.fabric_attr->fabric = fabric;
            if (hints) info.handle = hints->handle;
            if (domain && domain->name == placement.name) describe_open_domain(*info.domain_attr, *domain);
            refer_to_open_objects(info);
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
