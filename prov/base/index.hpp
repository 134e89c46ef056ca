// Finds elements by a key, among those that are seldom looked for. Adding one only puts it in a list, and it
// is hashed when a search first needs that. Nothing here can fail, and a destroyed element leaves by itself.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "base/list.hpp"

namespace srd {

inline std::uint64_t as_key(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

// `KeyOf` gives the key of a T.
template <class T, class Tag, class KeyOf>
class Index {
public:
    using Bucket = List<T, Tag>;

    explicit Index(KeyOf key_of = {}) : key_of_(key_of) {}

    void add(T& element) { unhashed_.push_back(element); }

    // All that have the key, in the order in which they were added, and perhaps some others.
    Bucket& candidates(std::uint64_t key) {
        if (!unhashed_.empty()) hash_new();
        return bucket(key);
    }
    T* find(std::uint64_t key, auto wanted) { return candidates(key).find(wanted); }

    [[gnu::noinline]] void hash_new() {
        while (T* element = unhashed_.front()) {
            if (--until_counting_ == 0) grow_if_crowded();
            bucket(key_of_(*element)).push_back(*element);
        }
    }

    // Gives back the room of those that have left.
    void trim() {
        if (bucket_count_ <= kept_buckets) return;
        if (const std::size_t count = count_hashed(); 8 * count < bucket_count_) resize(count);
    }

private:
    static constexpr std::size_t kept_buckets = 1024;

    std::span<Bucket> buckets() { return {table_ ? table_.get() : &only_, bucket_count_}; }
    Bucket& bucket(std::uint64_t key) {
        const std::uint64_t mixed = (key ^ key >> 32) * 0x9e3779b97f4a7c15;
        return buckets()[(mixed >> 32) * bucket_count_ >> 32];
    }

    // Elements leave unseen, so they are counted, seldom enough for that to cost little.
    void grow_if_crowded() {
        const std::size_t count = count_hashed();
        if (count > bucket_count_) resize(count);
        until_counting_ = std::max(count, bucket_count_) / 2 + 4;
    }
    std::size_t count_hashed() {
        std::size_t count = 0;
        for (Bucket& list : buckets()) count += list.count();
        return count;
    }

    // Without the memory, longer lists are only slower.
    void resize(std::size_t count) {
        const std::size_t wanted = std::bit_ceil(2 * count + 1);
        std::unique_ptr<Bucket[]> table(new (std::nothrow) Bucket[wanted]);
        if (!table) return;
        const std::span<Bucket> old = buckets();
        table_.swap(table);
        bucket_count_ = wanted;
        until_counting_ = std::min(until_counting_, wanted);
        for (Bucket& list : old) {
            for (T& element : list) bucket(key_of_(element)).push_back(element);
        }
    }

    Bucket unhashed_;
    Bucket only_;  // until there is a table
    std::unique_ptr<Bucket[]> table_;
    std::size_t bucket_count_ = 1;
    std::size_t until_counting_ = 4;
    [[no_unique_address]] KeyOf key_of_;
};

}  // namespace srd
