// The calls of CUDA's runtime that aws-ofi-nccl and its tests make. Its error numbers are the driver's.
#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "cuda.hpp"

namespace {

// The runtime makes the primary context current in any thread that has none.
CUresult enter() {
    if (CUresult error = cuInit(0)) return error;
    CUcontext context = nullptr;
    cuCtxGetCurrent(&context);
    if (context) return CUDA_SUCCESS;
    if (CUresult error = cuDevicePrimaryCtxRetain(&context, 0)) return error;
    return cuCtxSetCurrent(context);
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

CUresult cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }

// The plugin insists on finding many calls that it never makes here, so every name is found.
CUresult cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                          unsigned long long /*flags*/, int* status) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    *function = dlsym(driver, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(driver, name);
    if (!*function) *function = reinterpret_cast<void*>(unsupported);
    if (status) *status = 0;
    return cuInit(0);
}

const char* cudaGetErrorString(CUresult error) {
    const char* text = nullptr;
    return cuGetErrorString(error, &text) == CUDA_SUCCESS ? text : "unknown error";
}

// Each rank of a host asks for a device of its own, and gets that of its process.
CUresult cudaSetDevice(int device) { return device >= 0 ? enter() : CUDA_ERROR_INVALID_DEVICE; }

CUresult cudaMalloc(void** pointer, std::size_t size) {
    CUdeviceptr memory = 0;
    CUresult result = enter();
    if (result == CUDA_SUCCESS && size != 0) result = cuMemAlloc_v2(&memory, size);
    *pointer = reinterpret_cast<void*>(memory);
    return result;
}

CUresult cudaFree(void* pointer) {
    if (CUresult error = enter()) return error;
    return pointer ? cuMemFree_v2(address(pointer)) : CUDA_SUCCESS;
}

CUresult cudaHostAlloc(void** pointer, std::size_t size, unsigned /*flags*/) {
    if (CUresult error = enter()) return error;
    *pointer = nullptr;
    if (size == 0) return CUDA_SUCCESS;
    if (posix_memalign(pointer, 4096, size) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
    return cuMemHostRegister_v2(*pointer, size, 0);
}

CUresult cudaFreeHost(void* pointer) {
    if (!pointer) return CUDA_SUCCESS;
    if (CUresult error = enter()) return error;
    if (CUresult error = cuMemHostUnregister(pointer)) return error;
    std::free(pointer);
    return CUDA_SUCCESS;
}

CUresult cudaMemcpy(void* to, const void* from, std::size_t size, int /*direction*/) {
    if (CUresult error = enter()) return error;
    return cuMemcpy(address(to), address(from), size);
}

CUresult cudaMemset(void* to, int value, std::size_t size) {
    if (CUresult error = enter()) return error;
    return cuMemsetD8_v2(address(to), static_cast<unsigned char>(value), size);
}

CUresult cudaStreamSynchronize(CUstream stream) {
    if (CUresult error = enter()) return error;
    return cuStreamSynchronize(stream);
}
}
