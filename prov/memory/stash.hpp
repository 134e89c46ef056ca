// Bytes that the provider keeps for a while: in place if they are few, and otherwise from a pool.
#pragma once

#include <array>
#include <bit>
#include <new>
#include <utility>

#include "base/bytes.hpp"

namespace srd {

// Keeps the blocks that it has had, by size. libstdc++'s own pool resource crashes if an allocation fails.
class StashPool {
public:
    StashPool() = default;
    StashPool(const StashPool&) = delete;
    StashPool& operator=(const StashPool&) = delete;
    ~StashPool() { free_down_to(0); }

    // `size` is over 32 bytes, and under 64 MiB.
    std::byte* allocate(std::size_t size) {
        Spare*& spare = spares_[class_of(size)];
        if (!spare) return static_cast<std::byte*>(::operator new(block_size(size)));
        spare_bytes_ -= spare->size;
        return reinterpret_cast<std::byte*>(std::exchange(spare, spare->next));
    }
    void deallocate(std::byte* block, std::size_t size) {
        Spare*& spare = spares_[class_of(size)];
        spare = new (block) Spare{spare, block_size(size)};
        spare_bytes_ += spare->size;
    }
    // Frees all but a few, and gives their bytes.
    std::size_t trim() { return free_down_to(MiB); }

private:
    struct Spare {
        Spare* next;
        std::size_t size;
    };

    // There are four sizes of block from one power of two to the next.
    static std::size_t step_of(std::size_t size) { return std::bit_floor(size - 1) / 4; }
    static std::size_t block_size(std::size_t size) { return ((size - 1) | (step_of(size) - 1)) + 1; }
    static std::size_t class_of(std::size_t size) {
        const auto step_bits = static_cast<std::size_t>(std::countr_zero(step_of(size)));
        return 4 * step_bits + ((size - 1) >> step_bits) % 4;
    }

    std::size_t free_down_to(std::size_t kept) {
        const std::size_t before = spare_bytes_;
        for (Spare*& spare : spares_) {
            while (spare && spare_bytes_ > kept) {
                spare_bytes_ -= spare->size;
                ::operator delete(std::exchange(spare, spare->next));
            }
        }
        return before - spare_bytes_;
    }

    std::array<Spare*, 4 * 24> spares_{};
    std::size_t spare_bytes_ = 0;
};

class Stash {
public:
    static constexpr std::size_t inline_size = 32;

    Stash() {}
    Stash(const Stash&) = delete;
    Stash& operator=(const Stash&) = delete;
    ~Stash() {
        if (size_ > inline_size) pooled_.pool->deallocate(pooled_.bytes, size_);
    }

    // Once only.
    MutableBytes allocate(StashPool& pool, std::size_t size) {
        if (size > inline_size) pooled_ = {&pool, pool.allocate(size)};
        size_ = size;
        return bytes();
    }

    MutableBytes bytes() { return {size_ > inline_size ? pooled_.bytes : inline_, size_}; }

private:
    struct Pooled {
        StashPool* pool;
        std::byte* bytes;
    };

    std::size_t size_ = 0;
    union {
        std::byte inline_[inline_size];
        Pooled pooled_;
    };
};

}  // namespace srd
