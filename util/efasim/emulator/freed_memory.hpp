// Which memory the program has freed although it is still registered.
//
// A block that starts where a region does is kept from the allocator for a while, so that nothing can rightly
// use it. AddressSanitizer does that for every block, and is asked instead.
#pragma once

#include "memory.hpp"

namespace efasim {

// Exists while a region starts at an address.
class RegionStart {
public:
    explicit RegionStart(std::uint64_t address);
    RegionStart(const RegionStart&) = delete;
    ~RegionStart();

private:
    std::atomic<std::uint32_t>& regions_;
};

// Gives the block that the allocator shall have in its place, or null. It takes no lock.
void* quarantine(void* block);

bool is_freed(Bytes memory);

}  // namespace efasim
