// Memory that is quick to register: a device pins one huge page in place of hundreds of small ones.
#pragma once

#include "base/descriptor.hpp"

namespace srd {

std::size_t huge_page_size();

// Zeroed, private and aligned to huge_page_size(). Its pages are huge where the kernel has some to give.
// Throws FI_EINVAL for 0, and FI_ENOMEM for more than the kernel will map.
Mapping map_huge_pages(std::size_t size);

}  // namespace srd
