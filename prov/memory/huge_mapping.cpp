#include "memory/huge_mapping.hpp"

#include <fstream>

namespace srd {

Mapping map_huge_pages(std::size_t size) {
    if (size == 0) refuse(FI_EINVAL, "cannot map 0 bytes; ask for at least 1");
    const std::size_t alignment = huge_page_size();
    const std::size_t length = round_up(size, page_size());
    void* const mapped = size > PTRDIFF_MAX ? MAP_FAILED
                                            : ::mmap(nullptr, length + alignment, PROT_READ | PROT_WRITE,
                                                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        refuse(FI_ENOMEM, "cannot map ", size, " bytes; ask for fewer, or raise ulimit -v if it is set");

    const auto address = reinterpret_cast<std::uintptr_t>(mapped);
    const std::size_t lead = round_up(address, alignment) - address;
    std::byte* const start = static_cast<std::byte*>(mapped) + lead;
    if (lead != 0) ::munmap(mapped, lead);
    ::munmap(start + length, alignment - lead);
    ::madvise(start, length, MADV_HUGEPAGE);  // if this is refused, small pages will do
    return Mapping(MutableBytes(start, size));
}

std::size_t huge_page_size() {
    static const std::size_t size = [] {
        const Uncancellable uncancellable;
        std::size_t reported = 0;
        std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> reported;
        return std::has_single_bit(reported) ? reported : 2 * MiB;
    }();
    return size;
}

}  // namespace srd
