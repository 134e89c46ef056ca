// The few calls of CUDA's driver API that we need, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstdint>

#include "base/shared_library.hpp"

namespace srd::cuda {

using Result = int;  // 0 is success
using Object = void*;
struct IpcHandle {
    std::array<std::byte, 64> opaque;
};

inline constexpr Result not_ready = 600, not_supported = 801;
inline constexpr unsigned stream_non_blocking = 1;
inline constexpr int capture_relaxed = 2;
inline constexpr unsigned host_register_portable = 1;
inline constexpr unsigned lazy_peer_access = 1;
inline constexpr int attribute_host_pointer = 4, attribute_sync_memops = 6, attribute_buffer_id = 7,
                     attribute_is_managed = 8;
inline constexpr int range_handle_dma_buffer = 1;
inline constexpr std::uint64_t mapping_by_pcie = 1;

struct Driver {
    // Loads it on first use. Throws FI_ENOSYS without it, or without a GPU.
    static const Driver& get() {
        static const Driver driver;
        return driver;
    }

    SharedLibrary library{"libcuda.so.1", FI_ENOSYS, "install CUDA's driver, or set fi_hmem_override_ops"};
    Result (*init)(unsigned) = library.find("cuInit");
    Result (*get_device)(int*, int) = library.find("cuDeviceGet");
    Result (*current_device)(int*) = library.find("cuCtxGetDevice");
    Result (*retain_context)(Object*, int) = library.find("cuDevicePrimaryCtxRetain");
    Result (*release_context)(int) = library.find("cuDevicePrimaryCtxRelease_v2");
    Result (*push_context)(Object) = library.find("cuCtxPushCurrent_v2");
    Result (*pop_context)(Object*) = library.find("cuCtxPopCurrent_v2");
    Result (*create_stream)(Object*, unsigned) = library.find("cuStreamCreate");
    Result (*destroy_stream)(Object) = library.find("cuStreamDestroy_v2");
    Result (*synchronize)(Object) = library.find("cuStreamSynchronize");
    Result (*query)(Object) = library.find("cuStreamQuery");
    Result (*copy)(void*, const void*, std::size_t, Object) = library.find("cuMemcpyAsync");
    Result (*pin)(void*, std::size_t, unsigned) = library.find("cuMemHostRegister_v2");
    Result (*unpin)(void*) = library.find("cuMemHostUnregister");

    Result (*swap_capture_mode)(int*) = library.find_if_there("cuThreadExchangeStreamCaptureMode");
    Result (*allocate)(std::byte**, std::size_t) = library.find_if_there("cuMemAlloc_v2");
    Result (*deallocate)(void*) = library.find_if_there("cuMemFree_v2");
    Result (*get_attribute)(void*, int, const void*) = library.find_if_there("cuPointerGetAttribute");
    Result (*set_attribute)(const void*, int, const void*) = library.find_if_there("cuPointerSetAttribute");
    Result (*export_range)(void*, std::uintptr_t, std::size_t, int,
                           std::uint64_t) = library.find_if_there("cuMemGetHandleForAddressRange");
    Result (*get_range)(const std::byte**, std::size_t*,
                        const void*) = library.find_if_there("cuMemGetAddressRange_v2");
    Result (*get_handle)(IpcHandle*, const void*) = library.find_if_there("cuIpcGetMemHandle");
    Result (*open_handle)(const std::byte**, IpcHandle,
                          unsigned) = library.find_if_there("cuIpcOpenMemHandle_v2");
    Result (*close_handle)(const void*) = library.find_if_there("cuIpcCloseMemHandle");
    Result (*copy_within_device)(void*, const void*, std::size_t,
                                 Object) = library.find_if_there("cuMemcpyDtoDAsync_v2");

private:
    Driver() {
        if (const Result error = init(0))
            refuse(FI_ENOSYS, "cuInit failed with error ", error, "; check that a GPU is visible");
    }
};

}  // namespace srd::cuda
