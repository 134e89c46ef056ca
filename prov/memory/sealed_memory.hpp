// Memory that one process can hand to another, as a descriptor.
#pragma once

#include "base/descriptor.hpp"

namespace srd {

Descriptor create_shared_memory(std::size_t size);
// Refuses memory that its creator could shrink, which would raise SIGBUS in us.
Mapping map_shared_memory(const Descriptor& memory, std::size_t size);
// The same for memory of which most is never touched, so that a huge page would be wasted on it.
Mapping map_sparse_memory(const Descriptor& memory, std::size_t size);

}  // namespace srd
