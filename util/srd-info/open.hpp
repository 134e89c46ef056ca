// Opening the provider as a job would, but with its reasons for refusing.
#pragma once

#include "base/settings.hpp"
#include "common/endpoint.hpp"
#include "device/interfaces.hpp"

namespace srd::info {

Settings read_settings();
tool::ToolEndpoint open_endpoint();

// What FI_PROVIDER, as this program was started with it, makes of a job.
struct ProviderChoice {
    bool is_certain;
    bool is_possible;
    std::string doubt;  // unless it is certain to use srd
};
const ProviderChoice& provider_choice();

// Those that an endpoint over UDP has.
std::vector<Interface> read_usual_addresses(const Settings& settings);

}  // namespace srd::info
