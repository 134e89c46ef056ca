// Memory for a link's unacknowledged datagrams. They lie end to end in blocks, so that a run of them is one
// buffer for a segmented send. An idle link holds no block.
#pragma once

#include <array>

#include "base/fifo.hpp"
#include "base/pool.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {

struct Block {
    Block() {}  // leaves the bytes untouched
    std::array<std::byte, max_batch_bytes> bytes;
};

class DatagramStore {
public:
    explicit DatagramStore(Pool<Block>& pool) : pool_(pool) {}
    DatagramStore(const DatagramStore&) = delete;
    DatagramStore& operator=(const DatagramStore&) = delete;
    ~DatagramStore() { release_before(nullptr); }

    bool block_has_room(std::size_t size) const {
        return !blocks_.empty() && used_ + size <= max_batch_bytes;
    }

    // Where the next datagram can grow to `size` bytes. It takes no space until keep().
    std::byte* next(std::size_t size) {
        if (!block_has_room(size)) {
            blocks_.push_back(&pool_.create());
            used_ = 0;
        }
        return blocks_.back()->bytes.data() + used_;
    }
    void keep(std::size_t size) { used_ += size; }

    // Frees the blocks older than the one that holds `oldest`, or all of them for null.
    void release_before(const std::byte* oldest) {
        while (!blocks_.empty()) {
            Block& block = *blocks_.front();
            if (oldest >= block.bytes.data() && oldest < block.bytes.data() + max_batch_bytes) return;
            pool_.destroy(block);
            blocks_.pop_front();
        }
    }

private:
    Pool<Block>& pool_;
    Fifo<Block*> blocks_;
    std::size_t used_ = 0;  // of the newest block
};

}  // namespace srd::udp
