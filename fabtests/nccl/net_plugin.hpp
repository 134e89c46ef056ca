// Version 11 of the interface between NCCL and a network plugin. Every call returns 0 for success.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace nccl {

constexpr const char* plugin_symbol = "ncclNetPlugin_v11";
constexpr int host_pointer = 1, cuda_pointer = 2, dma_buf_pointer = 4;
constexpr int log_warning = 2, log_info = 3;

using Handle = std::array<char, 128>;
using Logger = void(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);

struct Config {
    int traffic_class = -1;
};

struct Properties {
    const char* name;
    const char* pci_path;
    std::uint64_t guid;
    int pointer_kinds;
    std::array<char, 256> rest;  // more than the plugin fills
};

// A call that makes a connection or a request leaves it null to say "try again".
struct Plugin {
    const char* name;
    int (*init)(void** context, std::uint64_t id, Config* config, Logger* logger, void* profiler);
    int (*devices)(int* count);
    int (*get_properties)(int device, Properties* properties);
    int (*listen)(void* context, int device, void* handle, void** listener);
    int (*connect)(void* context, int device, void* handle, void** sender, void** offload);
    int (*accept)(void* listener, void** receiver, void** offload);
    int (*register_memory)(void* connection, void* data, std::size_t size, int type, void** region);
    int (*register_dma_buf)(void* connection, void* data, std::size_t size, int type, std::uint64_t offset,
                            int descriptor, void** region);
    int (*deregister_memory)(void* connection, void* region);
    int (*send)(void* sender, void* data, std::size_t size, int tag, void* region, void* profile,
                void** request);
    int (*receive)(void* receiver, int count, void** data, std::size_t* sizes, int* tags, void** regions,
                   void** profiles, void** request);
    int (*flush)(void* receiver, int count, void** data, int* sizes, void** regions, void** request);
    int (*test)(void* request, int* done, int* sizes);
    int (*close_sender)(void* sender);
    int (*close_receiver)(void* receiver);
    int (*close_listener)(void* listener);
    void* get_device_region;
    void* receive_consumed;
    void* make_virtual_device;
    int (*finalize)(void* context);
};

}  // namespace nccl
