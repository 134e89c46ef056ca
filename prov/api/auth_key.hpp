// The auth_key of a domain's or an endpoint's attributes, which is the job key.
#pragma once

#include <rdma/fabric.h>

#include "base/error.hpp"
#include "base/job_key.hpp"

namespace srd::api {

// Empty if there is none. Before version 1.5 the fields do not exist.
template <class Attributes>
Bytes auth_key_of(const Attributes& attributes, std::uint32_t api_version) {
    if (api_version < FI_VERSION(1, 5) || attributes.auth_key_size == 0) return {};
    if (!attributes.auth_key || attributes.auth_key_size > JobKey::max_size)
        refuse(FI_EINVAL, "auth_key must point to auth_key_size bytes, and at most ", JobKey::max_size);
    return std::as_bytes(std::span(attributes.auth_key, attributes.auth_key_size));
}

template <class Attributes>
JobKey job_key_of(const Attributes& attributes, std::uint32_t api_version, const JobKey& otherwise) {
    const Bytes secret = auth_key_of(attributes, api_version);
    return secret.empty() ? otherwise : JobKey(secret);
}

}  // namespace srd::api
