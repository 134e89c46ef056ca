// For a build without rdma-core's headers.
#include "base/error.hpp"
#include "self_test.hpp"

srd::info::SelfTest srd::info::run_self_test() { refuse(FI_ENODEV, "srd was built without rdma-core"); }
