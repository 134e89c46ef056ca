#include "allocations.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace random_calls {
namespace {

thread_local bool spared = false;
std::atomic<uint64_t> position;
std::atomic<unsigned> failure_period, failure_burst = 1;
std::atomic<long> live, failed;

bool fails_now() {
    const unsigned period = failure_period, burst = failure_burst;
    if (spared || period == 0) return false;
    uint64_t mixed = position++ / burst * 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 31) * 0xd6e8feb86659fd93;
    return (mixed >> 32) % period == 0;
}

void* allocate(size_t size, size_t alignment) {
    void* block = nullptr;
    if (fails_now() || posix_memalign(&block, std::max(alignment, sizeof block), size) != 0) {
        ++failed;
        throw std::bad_alloc();
    }
    ++live;
    return block;
}

void release(void* block) {
    if (block) --live;
    std::free(block);
}

}  // namespace

void fail_allocations(uint64_t seed, unsigned period, unsigned burst) {
    position = seed << 32;
    failure_burst = burst;
    failure_period = period;
}

InProvider::InProvider() { spared = false; }
InProvider::~InProvider() { spared = true; }
void spare_this_thread() { spared = true; }

long live_allocations() { return live; }
long failed_allocations() { return failed; }

}  // namespace random_calls

// A sanitizer has its own version of each, so none can be left to call another.
using random_calls::allocate, random_calls::release;
void* operator new(size_t size) { return allocate(size, __STDCPP_DEFAULT_NEW_ALIGNMENT__); }
void* operator new[](size_t size) { return operator new(size); }
void* operator new(size_t size, std::align_val_t unit) { return allocate(size, static_cast<size_t>(unit)); }
void* operator new[](size_t size, std::align_val_t unit) { return operator new(size, unit); }
void* operator new(size_t size, const std::nothrow_t&) noexcept try {
    return operator new(size);
} catch (const std::bad_alloc&) {
    return nullptr;
}
void* operator new[](size_t size, const std::nothrow_t& tag) noexcept { return operator new(size, tag); }
void operator delete(void* block) noexcept { release(block); }
void operator delete[](void* block) noexcept { release(block); }
void operator delete(void* block, size_t) noexcept { release(block); }
void operator delete[](void* block, size_t) noexcept { release(block); }
void operator delete(void* block, std::align_val_t) noexcept { release(block); }
void operator delete[](void* block, std::align_val_t) noexcept { release(block); }
void operator delete(void* block, size_t, std::align_val_t) noexcept { release(block); }
void operator delete[](void* block, size_t, std::align_val_t) noexcept { release(block); }
