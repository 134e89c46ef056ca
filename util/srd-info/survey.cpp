#include "survey.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "common/text.hpp"
#include "open.hpp"

namespace srd::info {
namespace {

constexpr const char* no_pinning = "key table only: nothing is pinned";

void add_efa_devices(Survey& survey, const Settings& settings, bool on_efa) try {
    for (const efa::DeviceInfo& device : efa::list_devices()) {
        const char* const reason = !on_efa ? "FI_SRD_DEVICE is udp"
                                   : settings.device == DeviceChoice::efa
                                       ? "FI_SRD_DEVICE is efa"
                                       : "EFA comes first where there is one";
        survey.devices.push_back({"efa", on_efa, reason, device.name, to_string(device.address.gid), device});
    }
} catch (const Error& error) {
    survey.devices.push_back({"efa", false, error.what()});
}

std::string why_used(const Settings& settings, const Interface& interface, bool first) {
    if (!first) return "a further way to peers";
    if (!settings.interface.empty()) return "FI_SRD_IFACE selects it";
    if (interface.kind == InterfaceKind::loopback)
        return "no other interface is up, so other hosts are out of reach";
    return interface.default_route ? "it has the default route" : "it is the best by kind and speed";
}

void add_interfaces(Survey& survey, const Settings& settings, bool on_efa) {
    if (on_efa) return survey.devices.push_back({"udp", false, "EFA is used"});
    const std::vector<Interface> used = read_usual_addresses(settings);
    for (const Interface& interface : used)
        survey.devices.push_back({"udp", true, why_used(settings, interface, &interface == used.data()),
                                  interface.name, to_string(interface.gid)});
    for (const Interface& interface : list_interfaces()) {
        if (std::ranges::count(used, interface.gid, &Interface::gid) > 0) continue;
        const std::string address = to_string(interface.gid);
        survey.devices.push_back(
            {"udp", false, "FI_SRD_IFACE=" + address + " would select it", interface.name, address});
    }
}

EndpointAbilities abilities_of(const fi_info& info) {
    EndpointAbilities abilities{{},
                                info.ep_attr->max_msg_size,
                                info.tx_attr->inject_size,
                                info.tx_attr->size,
                                info.domain_attr->cq_data_size};
    // The endpoint's own entry has only what we asked for.
    fi_info* const hints = fi_allocinfo();
    fi_info* offer = nullptr;
    if (hints) hints->fabric_attr->prov_name = strdup("srd");
    fi_getinfo(tool::ToolEndpoint::api_version, nullptr, nullptr, 0, hints, &offer);
    std::istringstream names(fi_tostr(offer ? &offer->caps : &info.caps, FI_TYPE_CAPS));
    fi_freeinfo(offer);
    fi_freeinfo(hints);
    for (std::string name; std::getline(names >> std::ws, name, ',');) abilities.capabilities.push_back(name);
    return abilities;
}

std::string registration_on_efa(const Settings& settings) {
    const auto device = efa::open_device(efa::list_devices().front(), settings, false);
    const Registrar* const registrar = device->registrar();
    return concat(registrar->name(), registrar == device->local_registrar() ? ", not cached" : "");
}

std::vector<SettingReport> list_settings() {
    std::vector<SettingReport> settings;
    for (const SettingSpec& spec : setting_specs()) {
        const std::string name = concat("FI_SRD_", spec.name);
        const char* const given = std::getenv(name.c_str());
        const std::string value(parse::unquote(given ? given : ""));
        const bool secret = name == "FI_SRD_AUTH_KEY" && parse::lowercase(value) != spec.default_value;
        settings.push_back({name,
                            value.empty() ? spec.default_value
                            : secret      ? "(hidden)"
                                          : value,
                            !value.empty()});
    }
    return settings;
}

std::filesystem::path library_of(const void* address) {
    Dl_info library{};
    return ::dladdr(address, &library) && library.dli_fname ? library.dli_fname : "";
}

// We look beside ourselves, but a job's libfabric looks only beside itself unless it is told.
HostCheck check_provider_path(const std::filesystem::path& provider, bool path_given) {
    if (path_given) return {"provider", "FI_PROVIDER_PATH leads jobs to it"};
    const auto usual = library_of(::dlsym(RTLD_NEXT, "fi_version")).parent_path() / "libfabric";
    if (std::error_code ignored; equivalent(usual / provider.filename(), provider, ignored))
        return {"provider", "it is in libfabric's own folder"};
    return {"provider", "it is outside libfabric's own folder, so jobs will not find it",
            "export FI_PROVIDER_PATH=" + tool::shell_word(provider.parent_path().string())};
}

HostCheck check_provider(const std::filesystem::path& provider, bool path_given) {
    HostCheck found = check_provider_path(provider, path_given);
    const ProviderChoice& choice = provider_choice();
    if (choice.is_certain) return found;
    if (found.remedy.empty()) return {found.name, choice.doubt, "export FI_PROVIDER=srd"};
    return {found.name, found.found + "; " + choice.doubt, found.remedy + " FI_PROVIDER=srd"};
}

}  // namespace

Survey take_survey(bool provider_path_given) {
    const Settings settings = read_settings();
    const tool::ToolEndpoint endpoint = open_endpoint();
    const bool on_efa = endpoint.name().first.transport == Transport::efa;

    Survey survey{concat(FI_MAJOR(fi_version()), '.', FI_MINOR(fi_version())),
                  library_of(endpoint.ep()->ops)};
    survey.devices.push_back(
        {"shm", settings.shm, settings.shm ? "for peers on this host" : "FI_SRD_SHM is off"});
    add_efa_devices(survey, settings, on_efa);
    add_interfaces(survey, settings, on_efa);
    survey.abilities = abilities_of(endpoint.info());
    survey.registration = on_efa ? registration_on_efa(settings) : no_pinning;
    survey.settings = list_settings();
    survey.misspelt = misspelt_settings();
    survey.checks = check_host(settings, on_efa ? "" : endpoint.info().domain_attr->name);
    survey.checks.insert(survey.checks.begin(), check_provider(survey.provider, provider_path_given));
    return survey;
}

}  // namespace srd::info
