// A range of a program's memory, with what its descriptor says. It goes from the API's edge to the device.
#pragma once

#include "base/bytes.hpp"
#include "memory/registrar.hpp"

namespace srd {

class Accelerator;
class CopyEngine;

// What a region's descriptor points to.
struct MemoryOwner {
    Accelerator* accelerator = nullptr;  // null for host memory
    // With this, the network device reaches the memory by itself, for our own requests.
    SharedRegistration registration;
    // That device, if it also copies this accelerator memory, in place of the driver.
    CopyEngine* device = nullptr;
    // Expires once the region has closed, and no key of the device's reaches it.
    std::shared_ptr<const void> lifetime;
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
    // Whether the owner has a registration that covers the whole slice.
    bool is_registered() const {
        return owner && owner->registration && owner->registration->covers(bytes());
    }
    SharedRegistration registration() const { return is_registered() ? owner->registration : nullptr; }

    // Null for host memory.
    CopyEngine* engine() const;
    // Copy all of it, in any memory. They fail only if its engine does.
    [[nodiscard]] bool read(MutableBytes into) const;
    [[nodiscard]] bool write(Bytes from) const;
};

}  // namespace srd
