// Opening the provider as a job would, but with its reasons for refusing.
#pragma once

#include "base/settings.hpp"
#include "common/endpoint.hpp"

namespace srd::info {

Settings read_settings();
tool::ToolEndpoint open_endpoint();

}  // namespace srd::info
