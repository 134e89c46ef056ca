// NCCL's LL and LL128 protocols poll flags inside their data, and give wrong results unless that lands in
// order. Once aws-ofi-nccl has GPUDirect it rules them out only for a provider that is named efa.
#pragma once

namespace srd::api {

// Sets NCCL_PROTO=simple, if that plugin is loaded and the variable is unset.
void keep_nccl_to_simple_protocol();

}  // namespace srd::api
