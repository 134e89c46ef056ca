// Device memory, pinned memory and copies.
//
// An allocation is an inaccessible mapping, whose address the caller gets, followed by a hidden one of
// the same file, which also serves as its dma-buf. A copy on a stream happens as late as CUDA allows, so that
// a missing wait shows. Another process opens an IPC handle by mapping that file.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda.hpp"
#include "faults.hpp"

namespace {

struct Copy {
    void* to;
    const void* from;
    std::size_t size;
};

struct IpcHandle {
    pid_t process;
    int file;
    ino_t inode;
    std::size_t size;
};

struct Import {
    ino_t inode;
    unsigned opens;
};

}  // namespace

struct CUstream_st {
    std::vector<Copy> pending;
    bool stalled = false;
    bool queried = false;  // since its last copy began

    bool is_stalled() { return stalled = stalled && cuda_substitute_is_holding(); }
    void finish() {
        if (is_stalled()) return;
        for (const Copy& copy : pending) std::memmove(copy.to, copy.from, copy.size);
        pending.clear();
    }
};

namespace {

using Ranges = std::map<CUdeviceptr, std::size_t>;

struct State {
    std::mutex mutex;
    Ranges allocations;
    std::map<CUdeviceptr, int> files;       // of our own allocations
    std::map<CUdeviceptr, Import> imports;  // the others
    std::set<CUdeviceptr> synchronous;
    std::set<CUdeviceptr> managed;
    Ranges pinned;
    std::set<CUstream> streams;
    CUstream_st default_stream;
    CudaSubstituteCounts counts{};

    CUstream find(CUstream stream) {
        if (!stream) return &default_stream;
        return streams.contains(stream) ? stream : nullptr;
    }

    void finish_all() {
        default_stream.finish();
        for (CUstream stream : streams) stream->finish();
    }
};

// Never destroyed, since libfabric closes its providers after static destructors have begun.
State& state = *new State;

template <class Body>
CUresult in_any_context(Body body, const char* call = __builtin_FUNCTION()) {
    if (!admit_call(call)) return CUDA_ERROR_NOT_SUPPORTED;
    std::lock_guard lock(state.mutex);
    return body();
}

template <class Body>
CUresult in_context(Body body, const char* call = __builtin_FUNCTION()) {
    CUdevice device = 0;
    if (CUresult error = cuCtxGetDevice(&device)) return error;
    return in_any_context(body, call);
}

const Ranges::value_type* overlap(const Ranges& ranges, CUdeviceptr address, std::size_t size = 1) {
    auto range = ranges.lower_bound(address + size);
    if (range == ranges.begin()) return nullptr;
    --range;
    return range->first + range->second > address ? &*range : nullptr;
}

bool holds(const Ranges::value_type& range, CUdeviceptr address, std::size_t size) {
    return address >= range.first && size <= range.first + range.second - address;
}

std::size_t whole_pages(std::size_t size) {
    auto page = static_cast<std::size_t>(getpagesize());
    return (size + page - 1) / page * page;
}

ino_t inode_of(int file) {
    struct stat status {};
    fstat(file, &status);
    return status.st_ino;
}

// 0 if it fails.
CUdeviceptr map_allocation(int file, std::size_t size) {
    const std::size_t half = whole_pages(size);
    void* const base = mmap(nullptr, 2 * half, PROT_NONE, MAP_SHARED, file, 0);
    if (base == MAP_FAILED) return 0;
    if (mmap(static_cast<char*>(base) + half, half, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
             0) == MAP_FAILED) {
        munmap(base, 2 * half);
        return 0;
    }
    state.allocations[reinterpret_cast<CUdeviceptr>(base)] = size;
    return reinterpret_cast<CUdeviceptr>(base);
}

void unmap_allocation(CUdeviceptr base) {
    state.finish_all();
    munmap(reinterpret_cast<void*>(base), 2 * whole_pages(state.allocations.extract(base).mapped()));
}

// One end of a copy. It has no bytes if it is only partly in an allocation or a pinned range.
struct Side {
    void* bytes = nullptr;
    bool pageable = false;
    bool on_device = false;
};

Side resolve(CUdeviceptr address, std::size_t size) {
    if (const auto* range = overlap(state.allocations, address, size)) {
        if (!holds(*range, address, size)) return {};
        return {reinterpret_cast<void*>(address + whole_pages(range->second)), false, true};
    }
    const auto* range = overlap(state.pinned, address);
    if (range && !holds(*range, address, size)) return {};
    return {reinterpret_cast<void*>(address), range == nullptr};
}

enum class Copying { now, on_stream, on_stream_within_device };

CUresult copy(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream handle, Copying how,
              const char* call = __builtin_FUNCTION()) {
    const auto body = [&] {
        CUstream stream = state.find(handle);
        if (!stream) return CUDA_ERROR_INVALID_HANDLE;
        if (size == 0) return CUDA_SUCCESS;
        Side target = resolve(to, size), source = resolve(from, size);
        if (!target.bytes || !source.bytes) return CUDA_ERROR_INVALID_VALUE;

        const bool async = how != Copying::now, within_device = target.on_device && source.on_device;
        if (how == Copying::on_stream_within_device && !within_device) return CUDA_ERROR_INVALID_VALUE;
        const bool deferred = async && !target.pageable && !source.pageable;
        stream->stalled |= deferred && take_stall();
        stream->queried = false;
        stream->pending.push_back({target.bytes, source.bytes, size});
        if (!deferred) stream->finish();
        state.counts.copies += 1;
        state.counts.bytes += size;
        state.counts.async_copies += async;
        state.counts.pinned_copies += deferred;
        state.counts.staged_bytes += async && !within_device ? size : 0;
        state.counts.device_copies += async && within_device;
        return CUDA_SUCCESS;
    };
    return in_context(body, call);
}

}  // namespace

CUresult cuMemAlloc_v2(CUdeviceptr* address, std::size_t size) {
    return in_context([&] {
        if (size == 0) return CUDA_ERROR_INVALID_VALUE;
        if (size > SIZE_MAX / 4) return CUDA_ERROR_OUT_OF_MEMORY;
        const int file = memfd_create("cuda", MFD_CLOEXEC);
        *address =
            ftruncate(file, static_cast<off_t>(whole_pages(size))) == 0 ? map_allocation(file, size) : 0;
        if (!*address) {
            close(file);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
        state.files[*address] = file;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned /*flags*/) {
    if (CUresult error = cuMemAlloc_v2(address, size)) return error;
    std::lock_guard lock(state.mutex);
    state.managed.insert(*address);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    return in_context([&] {
        if (!state.files.contains(address)) return CUDA_ERROR_INVALID_VALUE;
        close(state.files.extract(address).mapped());
        state.synchronous.erase(address);
        state.managed.erase(address);
        unmap_allocation(address);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
    return in_context([&] {
        const auto* range = overlap(state.allocations, address);
        if (!range) return CUDA_ERROR_NOT_FOUND;
        if (base) *base = range->first;
        if (size) *size = range->second;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t size, int type,
                                       unsigned long long flags) {
    return in_context([&] {
        constexpr int dma_buffer = 1;
        const auto* range = overlap(state.allocations, address);
        if (type != dma_buffer || !range || state.managed.contains(range->first) ||
            !state.files.contains(range->first) || whole_pages(address) != address ||
            whole_pages(size) != size || size > range->first + whole_pages(range->second) - address)
            return CUDA_ERROR_INVALID_VALUE;
        // As on most GPUs, there is no mapping by PCIe beside the usual one.
        state.counts.pcie_exports_refused += flags != 0;
        if (flags != 0) return CUDA_ERROR_NOT_SUPPORTED;
        const std::string path = "/proc/self/fd/" + std::to_string(state.files.at(range->first));
        const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
        if (lseek(file, static_cast<off_t>(address - range->first), SEEK_SET) < 0)
            return CUDA_ERROR_OUT_OF_MEMORY;
        *static_cast<int*>(handle) = file;
        return CUDA_SUCCESS;
    });
}

CUresult cuPointerSetAttribute(const void* value, int attribute, CUdeviceptr address) {
    constexpr int sync_memops = 6;
    return in_any_context([&] {
        const auto* range = overlap(state.allocations, address);
        if (attribute != sync_memops || !range) return CUDA_ERROR_INVALID_VALUE;
        if (*static_cast<const unsigned*>(value)) state.synchronous.insert(range->first);
        return CUDA_SUCCESS;
    });
}

CUresult cuPointerGetAttribute(void* value, int attribute, CUdeviceptr address) {
    constexpr int host_pointer = 4, buffer_id = 7, is_managed = 8;
    return in_any_context([&] {
        const auto* range = overlap(state.allocations, address);
        if (range && attribute == buffer_id && state.files.contains(range->first)) {
            *static_cast<unsigned long long*>(value) = inode_of(state.files[range->first]);
            return CUDA_SUCCESS;
        }
        if (range && attribute == is_managed) {
            *static_cast<unsigned*>(value) = state.managed.contains(range->first);
            return CUDA_SUCCESS;
        }
        if (attribute != host_pointer) return CUDA_ERROR_NOT_SUPPORTED;
        if (!overlap(state.pinned, address)) return CUDA_ERROR_INVALID_VALUE;
        *static_cast<CUdeviceptr*>(value) = address;
        return CUDA_SUCCESS;
    });
}

CUresult cuPointerGetAttributes(unsigned count, const int* attributes, void** values, CUdeviceptr address) {
    constexpr int memory_type = 2, device_ordinal = 9;
    constexpr int unknown = 0, host = 1, device = 2;
    return in_any_context([&] {
        int type = overlap(state.pinned, address) ? host : unknown;
        if (overlap(state.allocations, address)) type = device;
        for (unsigned i = 0; i < count; ++i) {
            if (attributes[i] != memory_type && attributes[i] != device_ordinal)
                return CUDA_ERROR_NOT_SUPPORTED;
            *static_cast<int*>(values[i]) = attributes[i] == memory_type ? type : 0;
        }
        return CUDA_SUCCESS;
    });
}

CUresult cuMemHostRegister_v2(void* address, std::size_t size, unsigned /*flags*/) {
    return in_context([&] {
        auto start = reinterpret_cast<CUdeviceptr>(address);
        if (!address || size == 0 || overlap(state.allocations, start, size)) return CUDA_ERROR_INVALID_VALUE;
        if (overlap(state.pinned, start, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
        state.pinned[start] = size;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemHostUnregister(void* address) {
    return in_context([&] {
        state.finish_all();
        bool known = state.pinned.erase(reinterpret_cast<CUdeviceptr>(address)) != 0;
        return known ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
    return in_context([&] {
        if (!state.files.contains(base) || state.managed.contains(base)) return CUDA_ERROR_INVALID_VALUE;
        const int file = state.files[base];
        const IpcHandle contents{getpid(), file, inode_of(file), state.allocations[base]};
        *handle = {};
        std::memcpy(handle, &contents, sizeof contents);
        return CUDA_SUCCESS;
    });
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
    return in_context([&] {
        constexpr unsigned lazy_peer_access = 1;
        IpcHandle contents{};
        std::memcpy(&contents, &handle, sizeof contents);
        if (flags != lazy_peer_access) return CUDA_ERROR_INVALID_VALUE;
        if (contents.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
        for (auto& [base, import] : state.imports) {
            if (import.inode != contents.inode) continue;
            ++import.opens;
            *address = base;
            return CUDA_SUCCESS;
        }
        const std::string path =
            "/proc/" + std::to_string(contents.process) + "/fd/" + std::to_string(contents.file);
        const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
        if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
        *address = inode_of(file) == contents.inode ? map_allocation(file, contents.size) : 0;
        close(file);
        if (!*address) return CUDA_ERROR_INVALID_HANDLE;
        state.imports[*address] = {contents.inode, 1};
        ++state.counts.handles_opened;
        return CUDA_SUCCESS;
    });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    return in_context([&] {
        const auto import = state.imports.find(address);
        if (import == state.imports.end()) return CUDA_ERROR_INVALID_VALUE;
        if (--import->second.opens > 0) return CUDA_SUCCESS;
        state.imports.erase(import);
        unmap_allocation(address);
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
    return in_context([&] {
        *stream = new CUstream_st;
        state.streams.insert(*stream);
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    return in_context([&] {
        if (state.streams.erase(stream) == 0) return CUDA_ERROR_INVALID_HANDLE;
        stream->finish();
        delete stream;
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return in_context([&] {
        CUstream stream = state.find(handle);
        if (!stream) return CUDA_ERROR_INVALID_HANDLE;
        if (stream->is_stalled()) {
            state.mutex.unlock();
            wait_for_release();
            state.mutex.lock();
        }
        stream->finish();
        return CUDA_SUCCESS;
    });
}

// No copy is over when it is first asked about.
CUresult cuStreamQuery(CUstream handle) {
    return in_context([&] {
        CUstream stream = state.find(handle);
        if (!stream) return CUDA_ERROR_INVALID_HANDLE;
        if (std::exchange(stream->queried, true)) stream->finish();
        return stream->pending.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
    return copy(to, from, size, nullptr, Copying::now);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
    return copy(to, from, size, stream, Copying::on_stream);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
    return copy(to, reinterpret_cast<CUdeviceptr>(from), size, stream, Copying::on_stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
    return copy(to, from, size, stream, Copying::on_stream_within_device);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, std::size_t size) {
    return in_context([&] {
        if (size == 0) return CUDA_SUCCESS;
        Side target = resolve(to, size);
        if (!target.bytes || target.pageable) return CUDA_ERROR_INVALID_VALUE;
        state.default_stream.finish();
        std::memset(target.bytes, value, size);
        return CUDA_SUCCESS;
    });
}

void cuda_substitute_counts(CudaSubstituteCounts* counts) {
    std::lock_guard lock(state.mutex);
    *counts = state.counts;
    counts->calls = calls_made();
    counts->allocations = state.files.size();
    counts->open_handles = state.imports.size();
    counts->pinned_ranges = state.pinned.size();
    counts->synchronous_allocations = state.synchronous.size();
    counts->streams = state.streams.size();
}
