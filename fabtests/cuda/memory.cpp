// Device memory, pinned memory and copies.
//
// An allocation is an inaccessible mapping, whose address the caller gets, followed by a hidden one of
// the same file, which also serves as its dma-buf. A copy on a stream happens as late as CUDA allows, so that
// a missing wait shows.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "cuda.hpp"

namespace {

struct Copy {
    void* to;
    const void* from;
    std::size_t size;
};

}  // namespace

struct CUstream_st {
    std::vector<Copy> pending;

    void finish() {
        for (const Copy& copy : pending) std::memmove(copy.to, copy.from, copy.size);
        pending.clear();
    }
};

namespace {

using Ranges = std::map<CUdeviceptr, std::size_t>;

struct State {
    std::mutex mutex;
    Ranges allocations;
    std::map<CUdeviceptr, int> files;  // of the allocations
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
CUresult in_context(Body body) {
    CUdevice device = 0;
    if (CUresult error = cuCtxGetDevice(&device)) return error;
    std::lock_guard lock(state.mutex);
    return body();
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

// One end of a copy. It has no bytes if it is only partly in an allocation or a pinned range.
struct Side {
    void* bytes = nullptr;
    bool pageable = false;
};

Side resolve(CUdeviceptr address, std::size_t size) {
    if (const auto* range = overlap(state.allocations, address, size)) {
        if (!holds(*range, address, size)) return {};
        return {reinterpret_cast<void*>(address + whole_pages(range->second))};
    }
    const auto* range = overlap(state.pinned, address);
    if (range && !holds(*range, address, size)) return {};
    return {reinterpret_cast<void*>(address), range == nullptr};
}

CUresult copy(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream handle, bool async) {
    return in_context([&] {
        CUstream stream = state.find(handle);
        if (!stream) return CUDA_ERROR_INVALID_HANDLE;
        if (size == 0) return CUDA_SUCCESS;
        Side target = resolve(to, size), source = resolve(from, size);
        if (!target.bytes || !source.bytes) return CUDA_ERROR_INVALID_VALUE;

        bool deferred = async && !target.pageable && !source.pageable;
        stream->pending.push_back({target.bytes, source.bytes, size});
        if (!deferred) stream->finish();
        state.counts.copies += 1;
        state.counts.bytes += size;
        state.counts.async_copies += async;
        state.counts.pinned_copies += deferred;
        return CUDA_SUCCESS;
    });
}

}  // namespace

CUresult cuMemAlloc_v2(CUdeviceptr* address, std::size_t size) {
    return in_context([&] {
        if (size == 0) return CUDA_ERROR_INVALID_VALUE;
        if (size > SIZE_MAX / 4) return CUDA_ERROR_OUT_OF_MEMORY;
        std::size_t half = whole_pages(size);
        const int file = memfd_create("cuda", MFD_CLOEXEC);
        void* base = ftruncate(file, static_cast<off_t>(half)) == 0
                         ? mmap(nullptr, 2 * half, PROT_NONE, MAP_SHARED, file, 0)
                         : MAP_FAILED;
        if (base == MAP_FAILED || mmap(static_cast<char*>(base) + half, half, PROT_READ | PROT_WRITE,
                                       MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
            if (base != MAP_FAILED) munmap(base, 2 * half);
            close(file);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
        *address = reinterpret_cast<CUdeviceptr>(base);
        state.allocations[*address] = size;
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
        auto allocation = state.allocations.extract(address);
        if (!allocation) return CUDA_ERROR_INVALID_VALUE;
        state.finish_all();
        close(state.files.extract(address).mapped());
        state.synchronous.erase(address);
        state.managed.erase(address);
        munmap(reinterpret_cast<void*>(address), 2 * whole_pages(allocation.mapped()));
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
            whole_pages(address) != address || whole_pages(size) != size ||
            size > range->first + whole_pages(range->second) - address)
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
    std::lock_guard lock(state.mutex);
    const auto* range = overlap(state.allocations, address);
    if (attribute != sync_memops || !range) return CUDA_ERROR_INVALID_VALUE;
    if (*static_cast<const unsigned*>(value)) state.synchronous.insert(range->first);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, int attribute, CUdeviceptr address) {
    constexpr int host_pointer = 4, is_managed = 8;
    std::lock_guard lock(state.mutex);
    if (const auto* range = overlap(state.allocations, address); range && attribute == is_managed) {
        *static_cast<unsigned*>(value) = state.managed.contains(range->first);
        return CUDA_SUCCESS;
    }
    if (attribute != host_pointer) return CUDA_ERROR_NOT_SUPPORTED;
    if (!overlap(state.pinned, address)) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<CUdeviceptr*>(value) = address;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, const int* attributes, void** values, CUdeviceptr address) {
    constexpr int memory_type = 2, device_ordinal = 9;
    constexpr int unknown = 0, host = 1, device = 2;
    std::lock_guard lock(state.mutex);
    int type = overlap(state.pinned, address) ? host : unknown;
    if (overlap(state.allocations, address)) type = device;
    for (unsigned i = 0; i < count; ++i) {
        if (attributes[i] != memory_type && attributes[i] != device_ordinal) return CUDA_ERROR_NOT_SUPPORTED;
        *static_cast<int*>(values[i]) = attributes[i] == memory_type ? type : 0;
    }
    return CUDA_SUCCESS;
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
        stream->finish();
        return CUDA_SUCCESS;
    });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
    return copy(to, from, size, nullptr, false);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
    return copy(to, from, size, stream, true);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
    return copy(to, reinterpret_cast<CUdeviceptr>(from), size, stream, true);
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
    counts->allocations = state.allocations.size();
    counts->pinned_ranges = state.pinned.size();
    counts->synchronous_allocations = state.synchronous.size();
    counts->streams = state.streams.size();
}
