#pragma once

#include <rdma/fabric.h>

#include <cstdint>

namespace srd::api {

// fi_getinfo: an RDM entry for each device and then a DGRAM one, as far as the hints allow.
int get_info(std::uint32_t api_version, const char* node, const char* service, std::uint64_t flags,
             const fi_info* hints, fi_info** result);

}  // namespace srd::api
