#pragma once

#include <memory>

#include "memory/accelerator.hpp"

namespace srd {

// Loads CUDA's driver library on first use. Throws FI_ENOSYS without it, or without the device.
std::unique_ptr<Accelerator> open_cuda(int device);
// That of the calling thread, or else the first. Throws if there is no driver.
int current_cuda_device();

}  // namespace srd
