// Bytes that the provider keeps for a while: in place if they are few, and otherwise from a pool.
#pragma once

#include <memory_resource>

#include "base/bytes.hpp"

namespace srd {

class StashPool : public std::pmr::unsynchronized_pool_resource {
public:
    StashPool()
        : unsynchronized_pool_resource(
              {.max_blocks_per_chunk = 64, .largest_required_pool_block = 64 * KiB}) {}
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
        if (size > inline_size) pooled_ = {&pool, static_cast<std::byte*>(pool.allocate(size))};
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
