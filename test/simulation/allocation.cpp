// Replaces operator new, so that a HostMemory can count allocations and make them fail.
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "support/host_memory.hpp"

namespace {

using srd::test::HostMemory;

std::ptrdiff_t size_of_block(void* block) { return static_cast<std::ptrdiff_t>(malloc_usable_size(block)); }

void* try_allocate(std::size_t size, std::align_val_t unit = std::align_val_t{alignof(std::max_align_t)}) {
    HostMemory* const memory = HostMemory::current();
    void* block = nullptr;
    if ((memory && !memory->grants()) ||
        posix_memalign(&block, std::max(static_cast<std::size_t>(unit), sizeof block), size) != 0)
        return nullptr;
    if (memory) memory->count(size_of_block(block));
    return block;
}

void* or_throw(void* block) { return block ? block : throw std::bad_alloc(); }

void free_block(void* block) {
    if (HostMemory* const memory = HostMemory::current()) memory->count(-size_of_block(block));
    std::free(block);
}

}  // namespace

// A sanitizer has its own version of each, so none can be left to call another.
void* operator new(std::size_t size) { return or_throw(try_allocate(size)); }
void* operator new[](std::size_t size) { return or_throw(try_allocate(size)); }
void* operator new(std::size_t size, std::align_val_t unit) { return or_throw(try_allocate(size, unit)); }
void* operator new[](std::size_t size, std::align_val_t unit) { return or_throw(try_allocate(size, unit)); }
void* operator new(std::size_t size, const std::nothrow_t&) noexcept { return try_allocate(size); }
void* operator new[](std::size_t size, const std::nothrow_t&) noexcept { return try_allocate(size); }
void* operator new(std::size_t size, std::align_val_t unit, const std::nothrow_t&) noexcept {
    return try_allocate(size, unit);
}
void operator delete(void* block) noexcept { free_block(block); }
void operator delete[](void* block) noexcept { free_block(block); }
void operator delete(void* block, std::size_t) noexcept { free_block(block); }
void operator delete[](void* block, std::size_t) noexcept { free_block(block); }
void operator delete(void* block, std::align_val_t) noexcept { free_block(block); }
void operator delete[](void* block, std::align_val_t) noexcept { free_block(block); }
void operator delete(void* block, std::size_t, std::align_val_t) noexcept { free_block(block); }
void operator delete[](void* block, std::size_t, std::align_val_t) noexcept { free_block(block); }
