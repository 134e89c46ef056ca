// Memory that the CPU cannot touch, and the little that the provider needs from its driver.
#pragma once

#include <mutex>
#include <vector>

#include "base/bytes.hpp"
#include "base/descriptor.hpp"
#include "memory/slice.hpp"

namespace srd {

// Any thread may call it.
class Accelerator {
public:
    static constexpr std::size_t bounce_size = 512 * KiB;

    virtual ~Accelerator() = default;

    // These log why they fail. The spans are host memory.
    [[nodiscard]] virtual bool copy_out(MutableBytes to, const std::byte* from) = 0;
    [[nodiscard]] virtual bool copy_in(std::byte* to, Bytes from) = 0;
    // Whether the CPU reaches this address too.
    virtual bool is_host_memory(const std::byte* /*address*/) { return false; }
    // No descriptor if it cannot. The buffer starts at the page that holds the first byte.
    virtual Descriptor export_dma_buffer(Bytes /*memory*/) { return {}; }
    // Whether a network driver may know this memory by its addresses alone, as peer memory.
    virtual bool is_peer_memory(const std::byte* /*address*/) { return false; }
    // Another device is going to read it, once the program's copies into it have returned.
    virtual void share_with_device(Bytes /*memory*/) {}

    // Host buffers of bounce_size bytes, pinned if the driver can, since copies to those are faster.
    std::byte* borrow_bounce_buffer() {
        const std::lock_guard lock(mutex_);
        if (free_.empty()) {
            free_.reserve(bounce_buffers_.size() + 1);
            free_.push_back(bounce_buffers_.emplace_back(bounce_size).as<std::byte>());
            pin({free_.back(), bounce_size});
        }
        std::byte* const buffer = free_.back();
        free_.pop_back();
        return buffer;
    }
    void return_bounce_buffer(std::byte* buffer) {
        const std::lock_guard lock(mutex_);
        free_.push_back(buffer);
    }

protected:
    // For one caller at a time. What it pins, its destructor must unpin.
    virtual void pin(MutableBytes /*host*/) {}

private:
    std::mutex mutex_;  // never held across a copy
    std::vector<Mapping> bounce_buffers_;
    std::vector<std::byte*> free_;
};

}  // namespace srd
