#include "memory/page_map.hpp"

#include <fcntl.h>

#include <array>

namespace srd {
namespace {

// An entry's bits, from the kernel's admin-guide/mm/pagemap.
constexpr std::uint64_t page_present = 1ULL << 63;
constexpr std::uint64_t page_shared_or_file = 1ULL << 61;
constexpr std::uint64_t page_write_protected = 1ULL << 57;
constexpr std::uint64_t page_mapped_once = 1ULL << 56;
constexpr std::uint64_t page_frame = (1ULL << 55) - 1;

// 0 for a page that is not ours alone: with the same frame, a store could then go to a copy.
PageMap::Frame own_frame(std::uint64_t entry) {
    constexpr std::uint64_t wanted = page_present | page_mapped_once;
    return (entry & (wanted | page_shared_or_file)) == wanted ? entry & page_frame : 0;
}

}  // namespace

// Not /proc/self, which is empty once the main thread has ended.
PageMap::PageMap() : PageMap("/proc/thread-self/pagemap") {}

PageMap::PageMap(pid_t other) : PageMap(concat("/proc/", other, "/pagemap").c_str()) {}

PageMap::PageMap(const char* path) {
    const Uncancellable uncancellable;
    file_ = Descriptor(checked(::open(path, O_RDONLY | O_CLOEXEC), path));
}

PageMap PageMap::with_frames() {
    PageMap map;
    const Mapping probe(page_size());
    // A fork by another thread would share the page.
    checked(::madvise(probe.as<void>(), page_size(), MADV_DONTFORK), "MADV_DONTFORK");
    *probe.as<volatile char>() = 1;
    if (map.frames_of(probe.bytes()).empty())
        refuse(FI_EACCES, "the kernel names physical pages only to a process with CAP_SYS_ADMIN");
    return map;
}

bool PageMap::read(std::uintptr_t first_page, std::span<Frame> entries) const {
    const auto offset = static_cast<off_t>(first_page * sizeof(Frame));
    return uncancelled(::pread, file_.get(), entries.data(), entries.size_bytes(), offset) ==
           static_cast<ssize_t>(entries.size_bytes());
}

std::vector<PageMap::Frame> PageMap::frames_of(Bytes memory) const {
    std::vector<Frame> frames(page_count(memory));
    if (!read(page_of(memory.data()), frames)) return {};
    for (Frame& frame : frames) {
        frame = own_frame(frame);
        if (frame == 0) return {};
    }
    return frames;
}

// `holds` is given each page's entry and its index.
bool PageMap::all_entries(Bytes memory, auto holds) const {
    std::array<Frame, 512> storage;
    const std::size_t count = page_count(memory);
    for (std::size_t done = 0; done < count; done += storage.size()) {
        const std::span entries(storage.data(), std::min(storage.size(), count - done));
        if (!read(page_of(memory.data()) + done, entries)) return false;
        for (std::size_t index = 0; index < entries.size(); ++index) {
            if (!holds(entries[index], done + index)) return false;
        }
    }
    return true;
}

bool PageMap::has_frames(Bytes memory, std::span<const Frame> frames) const {
    return all_entries(memory,
                       [&](Frame entry, std::size_t index) { return own_frame(entry) == frames[index]; });
}

// A write to a present page can still wait, for its file system or for a userfaultfd.
bool PageMap::is_ready(Bytes memory, Touch touch) const {
    const std::uint64_t examined =
        page_present | (touch == Touch::write ? page_shared_or_file | page_write_protected : 0);
    return all_entries(memory, [&](Frame entry, std::size_t) { return (entry & examined) == page_present; });
}

bool PageMap::is_private(const std::byte* address) const {
    Frame entry = 0;
    return read(page_of(address), {&entry, 1}) &&
           (entry & (page_present | page_shared_or_file)) == page_present;
}

}  // namespace srd
