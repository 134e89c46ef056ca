// Asks the kernel which physical pages lie behind a process's addresses. That changes no mapping.
#pragma once

#include <cstdint>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/mapping_check.hpp"

namespace srd {

// Any thread may call it. A forked child's copy still speaks of the parent.
class PageMap {
public:
    using Frame = std::uint64_t;

    // Throws if /proc is closed to us.
    PageMap();
    explicit PageMap(pid_t other);
    // Also throws if the kernel keeps the frames' numbers from us, which the next two need.
    static PageMap with_frames();

    // One for each page that `memory` touches. None unless all are present and the process's alone.
    std::vector<Frame> frames_of(Bytes memory) const;
    // Whether `memory` has those frames now. There may be more of them than it needs.
    bool has_frames(Bytes memory, std::span<const Frame> frames) const;

    // Whether the page is present, and no other process can store to it.
    bool is_private(const std::byte* address) const;
    // Whether that access to another process's memory would wait for no page.
    bool is_ready(Bytes memory, Touch touch) const;

private:
    explicit PageMap(const char* path);
    bool all_entries(Bytes memory, auto holds) const;
    bool read(std::uintptr_t first_page, std::span<Frame> entries) const;

    Descriptor file_;
};

inline std::uintptr_t page_of(const std::byte* address) {
    return reinterpret_cast<std::uintptr_t>(address) / page_size();
}

// `memory` is not empty.
inline std::size_t page_count(Bytes memory) { return page_of(&memory.back()) - page_of(memory.data()) + 1; }

}  // namespace srd
