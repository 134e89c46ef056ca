#include "api/gpu_direct.hpp"

#include "base/log.hpp"
#include "memory/cuda.hpp"
#include "memory/pinnable.hpp"

namespace srd::api {
namespace {

// Programs ask before they have any region, so we try one of our own.
bool takes_cuda_memory(Registrar& registrar) try {
    const std::unique_ptr<Accelerator> cuda = open_cuda(current_cuda_device());
    const std::shared_ptr<std::byte> page = cuda->allocate(page_size());
    return page && Pinnable({page.get(), page_size()}, cuda.get()).pin(registrar, {.local_write = true});
} catch (const Error& error) {
    log::info(error.what());
    return false;
}

}  // namespace

void require_gpu_direct(Domain& domain) {
    const auto lacking = [](const char* what) {
        refuse(FI_EOPNOTSUPP, "GPU memory needs CUDA's copies, or fi_hmem_override_ops: GPUDirect takes ",
               what);
    };
    if ((~domain.mr_mode() & (FI_MR_HMEM | FI_MR_ALLOCATED)) != 0) lacking("FI_MR_HMEM and FI_MR_ALLOCATED");
    if (!domain.settings().peer_to_peer) lacking("FI_HMEM_DISABLE_P2P to be off");
    if (!domain.device().copy_engine()) lacking("an EFA device that can read");
    // Only once, since freeing GPU memory waits for kernels, and later on those may be waiting for us.
    static const bool registers = takes_cuda_memory(*domain.device().local_registrar());
    if (!registers) lacking("a GPU, and a kernel with dma-buf or a peer-memory module");
}

}  // namespace srd::api
