#pragma once

#include "base/background.hpp"
#include "memory/cuda_context.hpp"
#include "memory/ipc.hpp"

namespace srd::cuda {

class CudaIpc final : public Ipc {
public:
    explicit CudaIpc(Context& context) : context_(context) {}

    std::optional<Handle> export_allocation(Bytes memory) override;
    std::unique_ptr<Import> import(const Handle& handle) override;
    std::unique_ptr<Copy> start_copy(std::byte* to, Bytes from) override;

private:
    Context& context_;
    // Opening a handle takes milliseconds, and closing one may wait for the program's kernels.
    Background background_;
};

}  // namespace srd::cuda
