// Memory for a link's unacknowledged datagrams. They lie end to end in blocks, so that a run of them is one
// buffer for a segmented send. An idle link holds no block.
#pragma once

#include <array>
#include <memory>

#include "base/fifo.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {

struct Block {
    Block() {}  // leaves the bytes untouched
    std::unique_ptr<Block> next_spare;
    std::array<std::byte, max_batch_bytes> bytes;
};

// Keeps as many blocks as one stream has needed, and frees what a burst to many peers leaves over.
class SpareBlocks {
public:
    // For a link that holds `held` already.
    Block* take(std::size_t held) {
        limit_ = std::max(limit_, held + 1);
        if (!first_) return new Block;
        --count_;
        return std::exchange(first_, std::move(first_->next_spare)).release();
    }
    void give(Block* block) {
        if (count_ == limit_) return delete block;
        ++count_;
        block->next_spare = std::exchange(first_, std::unique_ptr<Block>(block));
    }
    // Forgets what streams have needed.
    void trim() {
        for (limit_ = least_limit; count_ > limit_; --count_) first_ = std::move(first_->next_spare);
    }

private:
    static constexpr std::size_t least_limit = 2;

    std::unique_ptr<Block> first_;
    std::size_t count_ = 0;
    std::size_t limit_ = least_limit;
};

class DatagramStore {
public:
    explicit DatagramStore(SpareBlocks& spares) : spares_(spares) {}
    DatagramStore(const DatagramStore&) = delete;
    DatagramStore& operator=(const DatagramStore&) = delete;
    ~DatagramStore() { release_before(nullptr); }

    bool block_has_room(std::size_t size) const {
        return !blocks_.empty() && used_ + size <= max_batch_bytes;
    }

    // Where the next datagram can grow to `size` bytes. It takes no space until keep().
    std::byte* next(std::size_t size) {
        if (!block_has_room(size)) {
            blocks_.make_room();
            blocks_.push_back(spares_.take(blocks_.size()));
            used_ = 0;
        }
        return blocks_.back()->bytes.data() + used_;
    }
    void keep(std::size_t size) { used_ += size; }

    // Frees the blocks older than the one that holds `oldest`, or all of them for null.
    void release_before(const std::byte* oldest) {
        for (; !blocks_.empty(); blocks_.pop_front()) {
            Block* const block = blocks_.front();
            if (oldest >= block->bytes.data() && oldest < block->bytes.data() + max_batch_bytes) return;
            spares_.give(block);
        }
    }

    void clear() {
        release_before(nullptr);
        blocks_ = {};
    }

private:
    SpareBlocks& spares_;
    Fifo<Block*> blocks_;
    std::size_t used_ = 0;  // of the newest block
};

}  // namespace srd::udp
