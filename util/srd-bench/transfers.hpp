#pragma once

#include <memory>

#include "workload.hpp"

namespace bench {

// Opens an endpoint of `provider`, connects it to the partner's, and returns the job's test over it.
std::unique_ptr<Workload> make_transfer(const std::string& provider, const Role& role);

}  // namespace bench
