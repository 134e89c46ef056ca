// The library's one export.
#include <rdma/providers/fi_prov.h>

#include "api/fabric.hpp"
#include "api/info.hpp"
#include "api/limits.hpp"
#include "base/log.hpp"
#include "base/misspelt_settings.hpp"
#include "base/parse.hpp"
#include "progress/worker_group.hpp"

namespace srd::api {
namespace {

constinit fi_provider provider{
    .version = FI_VERSION(SRD_VERSION_MAJOR, SRD_VERSION_MINOR),
    .name = provider_name,
    .getinfo = guarded<get_info>,
    .fabric = guarded<Fabric::open>,
    .cleanup = guarded<progress::WorkerGroup::shut_down_all>,
};

fi_provider* initialise() {
    // The core skips a provider that is older than the version which a program asks for.
    provider.fi_version = fi_version();
    log::attach(provider);
    // As strings, since the core would read 64K as 64.
    for (const SettingSpec& spec : setting_specs()) {
        fi_param_define(&provider, parse::lowercase(spec.name).c_str(), FI_PARAM_STRING,
                        "%s: %s (default: %s)", spec.meaning, spec.accepts, spec.default_value);
    }
    for (const auto& [name, nearest] : misspelt_settings())
        log::tell_user(concat("srd: ", name, " is not a setting, and is ignored; the nearest is ", nearest));
    return &provider;
}

}  // namespace
}  // namespace srd::api

extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
    return srd::api::guarded<srd::api::initialise>();
}
