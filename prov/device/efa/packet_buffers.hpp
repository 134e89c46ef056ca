// Registered buffers for one queue. Their addresses are set aside at once, but their memory only as it is
// needed.
#pragma once

#include <vector>

#include "base/descriptor.hpp"
#include "device/efa/protection_domain.hpp"

namespace srd::efa {

// What the kernel lets this process pin.
std::size_t lockable_bytes();

class PacketBuffers {
public:
    // What any queue may have. Beyond that, all of a process's share an eighth of ulimit -l.
    static constexpr std::size_t usual_count = 256;

    // Throws unless the device takes a few.
    PacketBuffers(ProtectionDomain& domain, std::size_t size, std::size_t capacity);
    PacketBuffers(const PacketBuffers&) = delete;
    ~PacketBuffers();

    std::size_t count() const { return registration_of_.size(); }
    // The count that it may yet reach.
    std::size_t capacity() const { return capacity_; }
    MutableBytes operator[](std::size_t index) const { return memory_.bytes().subspan(index * size_, size_); }
    const Registration& registration_of(std::size_t index) const { return *registration_of_[index]; }

    // By up to `more`. Once the device has refused, it grows no further.
    void grow(std::size_t more) noexcept;

private:
    void add(std::size_t more);
    std::size_t extra_bytes_at(std::size_t count) const {
        return (std::max(count, usual_count) - usual_count) * size_;
    }

    ProtectionDomain& domain_;
    std::size_t size_;
    std::size_t capacity_;
    Mapping memory_;
    std::vector<SharedRegistration> registrations_;
    std::vector<const Registration*> registration_of_;
};

}  // namespace srd::efa
