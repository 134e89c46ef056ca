// The substitute's one device and its primary context.
#include <atomic>
#include <cstdlib>
#include <utility>

#include "cuda.hpp"

struct CUctx_st {
    std::atomic<int> users;
};

namespace {

std::atomic<bool> initialised;
CUctx_st primary;

// Every entry of a thread's stack is the primary context, so the depth says it all.
thread_local int depth;
thread_local int capture_mode;

CUresult check_device(CUdevice device) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    return device == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult check_context(CUcontext context) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    return context == &primary && primary.users > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUcontext current() { return depth > 0 ? &primary : nullptr; }

const char* name_of(CUresult error) {
    switch (error) {
    case CUDA_SUCCESS: return "CUDA_SUCCESS";
    case CUDA_ERROR_INVALID_VALUE: return "CUDA_ERROR_INVALID_VALUE";
    case CUDA_ERROR_OUT_OF_MEMORY: return "CUDA_ERROR_OUT_OF_MEMORY";
    case CUDA_ERROR_NOT_INITIALIZED: return "CUDA_ERROR_NOT_INITIALIZED";
    case CUDA_ERROR_NO_DEVICE: return "CUDA_ERROR_NO_DEVICE";
    case CUDA_ERROR_INVALID_DEVICE: return "CUDA_ERROR_INVALID_DEVICE";
    case CUDA_ERROR_INVALID_CONTEXT: return "CUDA_ERROR_INVALID_CONTEXT";
    case CUDA_ERROR_INVALID_HANDLE: return "CUDA_ERROR_INVALID_HANDLE";
    case CUDA_ERROR_NOT_FOUND: return "CUDA_ERROR_NOT_FOUND";
    case CUDA_ERROR_NOT_READY: return "CUDA_ERROR_NOT_READY";
    case CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: return "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED";
    case CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: return "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED";
    case CUDA_ERROR_NOT_SUPPORTED: return "CUDA_ERROR_NOT_SUPPORTED";
    }
    return nullptr;
}

}  // namespace

CUresult cuInit(unsigned flags) {
    if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible && *visible != '0') return CUDA_ERROR_NO_DEVICE;
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    *name = name_of(error);
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

CUresult cuDeviceGetCount(int* count) {
    *count = 1;
    return check_device(0);
}

// The device has no optional ability: no GPUDirect and no dma-buf.
CUresult cuDeviceGetAttribute(int* value, int attribute, CUdevice device) {
    constexpr int dma_buf_supported = 124;
    *value = attribute == dma_buf_supported;
    return check_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    if (CUresult error = check_device(device)) return error;
    ++primary.users;
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    if (CUresult error = check_device(device)) return error;
    if (CUresult error = check_context(&primary)) return error;
    --primary.users;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    if (CUresult error = check_context(context)) return error;
    ++depth;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
    if (depth == 0) return check_context(nullptr);
    --depth;
    if (context) *context = &primary;
    return CUDA_SUCCESS;
}

// Replaces the top of the stack; null pops it.
CUresult cuCtxSetCurrent(CUcontext context) {
    if (depth > 0) --depth;
    return context ? cuCtxPushCurrent_v2(context) : check_device(0);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current();
    return check_device(0);
}

CUresult cuCtxGetDevice(CUdevice* device) {
    *device = 0;
    return check_context(current());
}

CUresult cuThreadExchangeStreamCaptureMode(int* mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}
