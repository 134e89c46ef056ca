// Finds a domain's triggers by what they use, such as an endpoint, a region or a context. Any thread may call
// it, and its locks are taken last.
#pragma once

#include <array>
#include <bit>
#include <mutex>
#include <optional>
#include <set>

#include "completion/counter.hpp"

namespace srd::progress {

class TriggerIndex {
    struct Shard;

public:
    struct Entry {
        const void* key = nullptr;
        rdm::Counter* counter = nullptr;
        rdm::TriggerRank rank;

        auto operator<=>(const Entry&) const = default;
    };

    // Keeps an entry in the index.
    class Listing {
    public:
        Listing(TriggerIndex& index, const Entry& entry) : shard_(index.shard_of(entry.key)), entry_(entry) {
            const std::lock_guard lock(shard_.mutex);
            shard_.entries.insert(entry_);
        }
        Listing(const Listing&) = delete;
        ~Listing() {
            const std::lock_guard lock(shard_.mutex);
            shard_.entries.erase(entry_);
        }

    private:
        Shard& shard_;
        Entry entry_;
    };

    // The next with the same key. An entry that has only a key comes before all of those.
    std::optional<Entry> after(const Entry& entry) {
        Shard& shard = shard_of(entry.key);
        const std::lock_guard lock(shard.mutex);
        const auto next = shard.entries.upper_bound(entry);
        return next != shard.entries.end() && next->key == entry.key ? std::optional(*next) : std::nullopt;
    }

private:
    // So that threads with endpoints of their own seldom meet.
    static constexpr int shard_bits = 5;

    struct alignas(cache_line) Shard {
        std::mutex mutex;
        std::set<Entry> entries;
    };

    Shard& shard_of(const void* key) {
        return shards_[std::bit_cast<std::uint64_t>(key) * 0x9e3779b97f4a7c15 >> (64 - shard_bits)];
    }

    std::array<Shard, 1 << shard_bits> shards_;
};

}  // namespace srd::progress
