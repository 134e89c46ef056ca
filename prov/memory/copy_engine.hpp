// What copies between the host's memory and an accelerator's: its driver, or a network device that reaches
// both.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/slice.hpp"

namespace srd {

// Any thread may call it.
class CopyEngine {
public:
    static constexpr std::size_t bounce_size = 512 * KiB;

    virtual ~CopyEngine() = default;

    // These log why they fail. The slice is the accelerator's, and as long as the span.
    [[nodiscard]] virtual bool read(const Slice& from, MutableBytes into) = 0;
    [[nodiscard]] virtual bool write(const Slice& to, Bytes from) = 0;
    // Which an endpoint may forbid.
    virtual bool calls_driver() const = 0;
    // For a network device: whether the driver may do a copy at which it has failed.
    bool has_fallback() const { return has_fallback_; }
    void forgo_fallback() { has_fallback_ = false; }

    // Host buffers of bounce_size bytes, pinned if the engine can, since it copies those faster.
    std::byte* borrow_bounce_buffer() {
        std::unique_lock lock(mutex_);
        if (!free_.empty()) {
            std::byte* const buffer = free_.back();
            free_.pop_back();
            return buffer;
        }
        free_.reserve(bounce_buffers_.size() + 1);
        auto* const buffer = bounce_buffers_.emplace_back(bounce_size).as<std::byte>();
        lock.unlock();
        try {
            pin({buffer, bounce_size});
        } catch (...) {
            return_bounce_buffer(buffer);
            throw;
        }
        return buffer;
    }
    void return_bounce_buffer(std::byte* buffer) {
        const std::lock_guard lock(mutex_);
        free_.push_back(buffer);
    }

protected:
    // For several callers at once. What it pins, its destructor must unpin.
    virtual void pin(MutableBytes /*host*/) {}

private:
    std::atomic<bool> has_fallback_ = true;
    std::mutex mutex_;  // never held across a call of the engine
    std::vector<Mapping> bounce_buffers_;
    std::vector<std::byte*> free_;
};

}  // namespace srd
