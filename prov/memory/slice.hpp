// A range of a program's memory, with what its descriptor says. It goes from the API's edge to the device.
#pragma once

#include "base/bytes.hpp"
#include "memory/registrar.hpp"

namespace srd {

class Accelerator;

// What a region's descriptor points to.
struct MemoryOwner {
    Accelerator* accelerator = nullptr;  // null for host memory
    // With this, the network device reaches the memory by itself, for our own requests.
    SharedRegistration registration;
};

struct Slice {
    std::byte* start;
    std::size_t size;
    const MemoryOwner* owner;  // null for host memory of which nothing more is known

    static Slice of(MutableBytes memory) { return {memory.data(), memory.size(), nullptr}; }

    MutableBytes bytes() const { return {start, size}; }
    Slice first(std::size_t count) const { return {start, count, owner}; }
    Slice from(std::size_t offset) const { return {start + offset, size - offset, owner}; }

    Accelerator* accelerator() const { return owner ? owner->accelerator : nullptr; }
    // Null unless the owner has one that covers the whole slice.
    SharedRegistration registration() const {
        if (!owner || !owner->registration) return nullptr;
        const MutableBytes covered = owner->registration->memory;
        const auto offset =
            reinterpret_cast<std::uintptr_t>(start) - reinterpret_cast<std::uintptr_t>(covered.data());
        return fits_within(offset, size, covered.size()) ? owner->registration : nullptr;
    }
};

}  // namespace srd
