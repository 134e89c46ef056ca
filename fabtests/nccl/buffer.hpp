// What the driver and the replay share: checks, and buffers of host or CUDA memory with known contents.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "cuda.hpp"

inline void require(bool holds, const std::string& what) {
    if (holds) return;
    std::fprintf(stderr, "failed: %s\n", what.c_str());
    std::_Exit(1);  // other threads may be in the middle of a transfer
}

inline void require_zero(long result, const char* call) {
    if (result != 0) require(false, call + (" gave " + std::to_string(result)));
}

#define CALL(call) require_zero(call, #call)

// Gives the calling thread a CUDA context.
inline void enter_cuda() {
    CUcontext context = nullptr;
    CALL(cuInit(0));
    CALL(cuDevicePrimaryCtxRetain(&context, 0));
    CALL(cuCtxSetCurrent(context));
}

enum class Memory { host, cuda };

inline const char* name_of(Memory memory) { return memory == Memory::host ? "host" : "CUDA"; }

// Bytes that differ with the seed and with their place.
inline std::vector<char> pattern(std::size_t size, std::uint64_t seed) {
    std::vector<char> bytes(size + 8);
    std::uint64_t word = seed;
    for (char *next = bytes.data(), *end = next + size; next < end; next += 8) {
        word = word * 6364136223846793005 + 1442695040888963407;
        std::memcpy(next, &word, 8);
    }
    bytes.resize(size);
    return bytes;
}

// Whole pages, because the plugin rounds every registration to them.
class Buffer {
public:
    Buffer(Memory memory, std::size_t size) : memory_(memory), size_((size + page - 1) / page * page) {
        if (memory == Memory::cuda)
            CALL(cuMemAlloc_v2(&address_, size_));
        else
            address_ = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(page, size_));
        require(address_ != 0, "allocating a buffer");
    }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() {
        if (memory_ == Memory::cuda)
            cuMemFree_v2(address_);
        else
            std::free(data());
    }

    Memory memory() const { return memory_; }
    char* data() const { return reinterpret_cast<char*>(address_); }
    std::size_t size() const { return size_; }

    void write(const std::vector<char>& bytes, std::size_t offset = 0) const {
        CALL(cuMemcpy(address_ + offset, reinterpret_cast<CUdeviceptr>(bytes.data()), bytes.size()));
    }

    bool holds(const std::vector<char>& bytes, std::size_t offset = 0) const {
        std::vector<char> found(bytes.size());
        CALL(cuMemcpy(reinterpret_cast<CUdeviceptr>(found.data()), address_ + offset, found.size()));
        return found == bytes;
    }

private:
    static constexpr std::size_t page = 4096;
    Memory memory_;
    std::size_t size_;
    CUdeviceptr address_ = 0;
};
