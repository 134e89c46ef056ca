// A program may register addresses that are read-only or not mapped, and a peer's access to those must fail
// rather than fault. Registering checks nothing, and so costs the same for any region. Instead the kernel is
// asked about each of the first accesses, and then once about the whole region. If that has holes, the asking
// goes on.
//
// A region that has passed must stay mapped as it is until it is closed.
#pragma once

#include <atomic>

#include "base/bytes.hpp"

namespace srd {

enum class Touch { read, write };

// Whether the kernel's list has mappings for all of `memory` that allow it. False if the list cannot be read.
bool mappings_allow(Bytes memory, Touch touch, const char* list = "/proc/thread-self/maps");
// The same by faulting the pages in, as touching them would. No byte changes.
bool pages_allow(Bytes memory, Touch touch);

// Any worker may call it.
class MappingCheck {
public:
    // `most` is what peers may do.
    MappingCheck(Bytes region, Touch most) : region_(region), most_(most) {}

    bool passed() const { return passed_.load(std::memory_order_relaxed); }
    bool admits(Bytes part, Touch touch);

private:
    Bytes region_;
    Touch most_;
    std::atomic<bool> passed_ = false;
    std::atomic<std::uint64_t> spent_ = 0;  // on asking about accesses, in system calls or the like
};

}  // namespace srd
