// The part of CUDA's driver API that the substitute has, declared without NVIDIA's headers.
#pragma once

#include <cstddef>
#include <cstdint>

enum CUresult : int {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = 713,
    CUDA_ERROR_NOT_SUPPORTED = 801,
};

using CUdevice = int;
using CUdeviceptr = std::uintptr_t;
using CUcontext = struct CUctx_st*;
using CUstream = struct CUstream_st*;

extern "C" {

CUresult cuInit(unsigned flags);
CUresult cuDriverGetVersion(int* version);
CUresult cuGetErrorName(CUresult error, const char** name);
CUresult cuGetErrorString(CUresult error, const char** text);
CUresult cuDeviceGet(CUdevice* device, int ordinal);
CUresult cuDeviceGetCount(int* count);
CUresult cuDeviceGetAttribute(int* value, int attribute, CUdevice device);

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device);
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device);
CUresult cuCtxPushCurrent_v2(CUcontext context);
CUresult cuCtxPopCurrent_v2(CUcontext* context);
CUresult cuCtxSetCurrent(CUcontext context);
CUresult cuCtxGetCurrent(CUcontext* context);
CUresult cuCtxGetDevice(CUdevice* device);
CUresult cuThreadExchangeStreamCaptureMode(int* mode);

CUresult cuMemAlloc_v2(CUdeviceptr* address, std::size_t size);
CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned flags);
CUresult cuMemFree_v2(CUdeviceptr address);
CUresult cuMemGetAddressRange_v2(CUdeviceptr* base, std::size_t* size, CUdeviceptr address);
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t size, int type,
                                       unsigned long long flags);
CUresult cuPointerGetAttribute(void* value, int attribute, CUdeviceptr address);
CUresult cuPointerGetAttributes(unsigned count, const int* attributes, void** values, CUdeviceptr address);
CUresult cuPointerSetAttribute(const void* value, int attribute, CUdeviceptr address);
CUresult cuMemHostRegister_v2(void* address, std::size_t size, unsigned flags);
CUresult cuMemHostUnregister(void* address);

CUresult cuStreamCreate(CUstream* stream, unsigned flags);
CUresult cuStreamDestroy_v2(CUstream stream);
CUresult cuStreamSynchronize(CUstream stream);
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size);
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream);
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, std::size_t size, CUstream stream);
CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, std::size_t size);

// Not CUDA's, so its presence also tells the substitute from the real library.
struct CudaSubstituteCounts {
    std::uint64_t copies;         // by any call
    std::uint64_t bytes;          // in those copies
    std::uint64_t async_copies;   // on a stream
    std::uint64_t pinned_copies;  // on a stream, and touching no pageable memory
    std::uint64_t pcie_exports_refused;
    std::uint64_t allocations;  // that exist now, like the rest
    std::uint64_t synchronous_allocations;
    std::uint64_t pinned_ranges;
    std::uint64_t streams;
};
void cuda_substitute_counts(CudaSubstituteCounts* counts);
}
