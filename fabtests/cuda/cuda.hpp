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
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = 713,
    CUDA_ERROR_NOT_SUPPORTED = 801,
};

using CUdevice = int;
using CUdeviceptr = std::uintptr_t;
using CUcontext = struct CUctx_st*;
using CUstream = struct CUstream_st*;
struct CUipcMemHandle {
    char reserved[64];
};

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

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base);
CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags);
CUresult cuIpcCloseMemHandle(CUdeviceptr address);

CUresult cuStreamCreate(CUstream* stream, unsigned flags);
CUresult cuStreamDestroy_v2(CUstream stream);
CUresult cuStreamSynchronize(CUstream stream);
CUresult cuStreamQuery(CUstream stream);
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size);
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream);
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, std::size_t size, CUstream stream);
CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream);
CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, std::size_t size);

// Not CUDA's, so its presence also tells the substitute from the real library.
struct CudaSubstituteCounts {
    std::uint64_t calls;          // about memory or streams
    std::uint64_t copies;         // by any call
    std::uint64_t bytes;          // in those copies
    std::uint64_t async_copies;   // on a stream
    std::uint64_t pinned_copies;  // on a stream, and touching no pageable memory
    std::uint64_t staged_bytes;   // on a stream, between the host and the device
    std::uint64_t device_copies;  // on a stream, within the device
    std::uint64_t handles_opened;
    std::uint64_t pcie_exports_refused;
    std::uint64_t allocations;  // that exist now, like the rest
    std::uint64_t synchronous_allocations;
    std::uint64_t pinned_ranges;
    std::uint64_t streams;
    std::uint64_t open_handles;
};
void cuda_substitute_counts(CudaSubstituteCounts* counts);

// Calls of this name fail, until another is named or none ("").
void cuda_substitute_refuse(const char* call);
// Until the release, the next call of this name does not return, or the next copy on a stream does not end.
void cuda_substitute_hold(const char* call);
void cuda_substitute_stall_copy();
bool cuda_substitute_is_holding();
void cuda_substitute_release();
}
