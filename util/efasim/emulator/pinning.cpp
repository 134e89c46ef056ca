#include "pinning.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#include "host/config.hpp"

namespace efasim {
namespace {

using srd::refuse;

struct Area {
    std::uint64_t start = 0, end = 0;
    std::string rights;  // such as rw-p
    std::string path;
    bool kept_from_children = false;  // only smaps tells
};

std::vector<Area> areas_over(Bytes memory, const char* listing = "/proc/self/maps") {
    const auto start = reinterpret_cast<std::uint64_t>(memory.data());
    std::vector<Area> areas;
    std::ifstream file(listing);
    for (std::string line; std::getline(file, line);) {
        if (line.starts_with("VmFlags:") && !areas.empty())
            areas.back().kept_from_children = line.find(" dc") != std::string::npos;
        std::istringstream fields(line);
        Area area;
        char dash = 0;
        std::string unused;
        if (!(fields >> std::hex >> area.start >> dash >> area.end) || dash != '-' || area.end <= start)
            continue;
        if (area.start >= start + memory.size()) break;
        std::getline(fields >> area.rights >> unused >> unused >> unused >> std::ws, area.path);
        areas.push_back(area);
    }
    return areas;
}

// Far cheaper than the list of areas.
bool is_private_page(std::uint64_t address) {
    constexpr std::uint64_t of_file_or_shared = 1ULL << 61;
    const srd::Descriptor pages(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    std::uint64_t entry = 0;
    const auto place = static_cast<off_t>(address / MappedRing::page_size() * sizeof entry);
    return ::pread(pages.get(), &entry, sizeof entry, place) > 0 && !(entry & of_file_or_shared);
}

// From Linux 6.5 such pages cannot be pinned for writing, since their file system would miss the writes.
bool is_written_back(const Area& area) {
    struct statfs system {};
    return area.rights.ends_with('s') && ::statfs(area.path.c_str(), &system) == 0 &&
           system.f_type != TMPFS_MAGIC && system.f_type != HUGETLBFS_MAGIC;
}

}  // namespace

PinnedMemory PinnedMemory::of_program(std::uint64_t address, std::uint64_t length, bool writable) {
    PinnedMemory pinned;
    pinned.bytes_ = memory_at(address, length);
    const std::size_t slack = address % MappedRing::page_size();
    if (can_pin(address, length, writable)) {
        if (writable && !(is_private_page(address) && is_private_page(address + length - 1)) &&
            std::ranges::any_of(areas_over(pinned.bytes_), is_written_back))
            refuse(EFAULT, "a file's pages cannot be pinned for writing");
        pinned.locked_size_ = srd::round_up(slack + length, MappedRing::page_size());
        return pinned;
    }
    const std::vector<Area> areas = areas_over(pinned.bytes_);
    if (!Config::current().has(Feature::peer_memory) || areas.empty() || areas[0].rights != "---s" ||
        areas[0].start > address || areas[0].end < address + length)
        refuse(EFAULT, "the memory is not mapped for that access");
    pinned.move_to(::mremap(pinned.bytes_.data() - slack, 0, slack + length, MREMAP_MAYMOVE), slack, length);
    srd::checked(::mprotect(pinned.own_view_.get(), slack + length, PROT_READ | PROT_WRITE), "mprotect");
    return pinned;
}

PinnedMemory PinnedMemory::of_dma_buffer(int descriptor, std::uint64_t offset, std::uint64_t length) {
    struct stat file {};
    srd::checked(::fstat(descriptor, &file), "looking at a dma-buf");
    const std::uint64_t start = srd::checked(::lseek(descriptor, 0, SEEK_CUR), "looking at a dma-buf");
    if (!srd::fits_within(start, offset, file.st_size) ||
        !srd::fits_within(start + offset, length, file.st_size))
        refuse(EINVAL, "the range leaves the dma-buf");
    const std::size_t slack = (start + offset) % MappedRing::page_size();
    PinnedMemory pinned;
    pinned.move_to(::mmap(nullptr, slack + length, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor,
                          static_cast<off_t>(start + offset - slack)),
                   slack, length);
    return pinned;
}

void PinnedMemory::lose_pages_to_child() {
    const auto is_copied = [](const Area& area) {
        return area.rights.ends_with('p') && !area.kept_from_children;
    };
    if (own_view_ || std::ranges::none_of(areas_over(bytes_, "/proc/self/smaps"), is_copied)) return;
    const Bytes before = bytes_;
    move_to(::mmap(nullptr, before.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0,
            before.size());
    std::ignore = dma(bytes_, before);
}

void PinnedMemory::move_to(void* pages, std::size_t offset, std::size_t length) {
    srd::checked(pages == MAP_FAILED ? -1 : 0, "mapping memory for the device");
    own_view_ = {static_cast<std::byte*>(pages), Unmap{offset + length}};
    bytes_ = {own_view_.get() + offset, length};
}

}  // namespace efasim
