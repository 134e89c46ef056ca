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
    ~StashPool() {
        for (Spare* spare : spares_) {
            while (spare) ::operator delete(std::exchange(spare, spare->next));
        }
    }

    // `size` is at least that of a pointer.
    std::byte* allocate(std::size_t size) {
        Spare*& spare = spares_[class_of(size)];
        return static_cast<std::byte*>(spare ? std::exchange(spare, spare->next)
                                             : ::operator new(std::bit_ceil(size)));
    }
    void deallocate(std::byte* block, std::size_t size) {
        Spare*& spare = spares_[class_of(size)];
        spare = new (block) Spare{spare};
    }

private:
    struct Spare {
        Spare* next;
    };
    static std::size_t class_of(std::size_t size) { return std::bit_width(size - 1); }

    std::array<Spare*, 64> spares_{};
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
