#pragma once

#include <rdma/fi_tagged.h>

#include "api/posting.hpp"

namespace srd::api {

// `direction` is FI_SEND or FI_RECV.
ssize_t post_message(const Call& call, std::uint64_t direction, const fi_msg& message);
ssize_t post_message(const Call& call, std::uint64_t direction, const fi_msg_tagged& message);

}  // namespace srd::api
