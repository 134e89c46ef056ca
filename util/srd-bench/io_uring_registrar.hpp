// io_uring's buffer registration, standing in for a NIC's: it pins pages as a NIC's driver does, and counts
// them against the same limit. The registration cache's tests use it too.
#pragma once

#include <linux/io_uring.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/registrar.hpp"

namespace bench {

// It must outlive its registrations, which any thread may make or end.
class IoUringRegistrar final : public srd::Registrar {
public:
    // Throws srd::Error where the kernel refuses io_uring.
    explicit IoUringRegistrar(std::uint32_t capacity = 64);

    const char* name() const override { return "io_uring buffers, standing in for a NIC"; }
    bool pins() const override { return true; }
    srd::SharedRegistration register_memory(srd::MutableBytes memory, srd::Rights rights) override;

    // What a NIC would send for `address`: the byte in the pinned page, whatever is mapped there now.
    std::byte read_pinned(const srd::Registration& registration, const std::byte* address);

    std::size_t registrations_made() const { return made_; }
    std::size_t registrations_held() const {
        const std::lock_guard lock(mutex_);
        return capacity_ - free_slots_.size();
    }

private:
    long fill_slot(std::uint32_t slot, srd::MutableBytes memory);

    io_uring_params layout_{};
    srd::Descriptor ring_;
    std::uint32_t capacity_;
    mutable std::mutex mutex_;
    std::vector<std::uint32_t> free_slots_;
    std::atomic<std::size_t> made_ = 0;
};

}  // namespace bench
