#include "memory/mapping_check.hpp"

#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <bit>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <optional>

#include "base/descriptor.hpp"

namespace srd {
namespace {

// What may be spent on single accesses before the whole region is looked at, and what counts as one more
// call.
constexpr std::uint64_t calls_worth_a_survey = 64;
constexpr std::size_t bytes_worth_a_call = 64 * KiB;

// MADV_POPULATE_READ and MADV_POPULATE_WRITE, of Linux 5.14.
constexpr int populate_for_reading = 22, populate_for_writing = 23;

struct ListedMapping {
    std::uint64_t begin;
    std::uint64_t end;
    bool readable;
    bool writable;
    bool has_file;
};

class MappingList {
public:
    explicit MappingList(const char* path) : file_(uncancelled(std::fopen, path, "re")) {}

    // The first that ends above the address, which must rise from call to call.
    std::optional<ListedMapping> find(std::uint64_t address) const {
        if (!file_) return std::nullopt;
        Query query{.address = address};
        if (::ioctl(::fileno(file_.get()), _IOWR('f', 17, Query), &query) != 0)
            return errno == ENOENT ? std::nullopt : read_up_to(address);
        return ListedMapping{query.begin, query.end, (query.rights & 1) != 0, (query.rights & 2) != 0,
                             query.inode != 0};
    }

private:
    // PROCMAP_QUERY, of Linux 6.11, which spares us reading of all the mappings before.
    struct Query {
        std::uint64_t size = sizeof(Query);
        std::uint64_t flags = 0x10;  // covering, or else the next
        std::uint64_t address = 0, begin = 0, end = 0, rights = 0, page_size = 0, offset = 0, inode = 0;
        std::uint64_t unused[4]{};
    };
    struct Close {
        void operator()(std::FILE* file) const { uncancelled(std::fclose, file); }
    };

    std::optional<ListedMapping> read_up_to(std::uint64_t address) const {
        const Uncancellable uncancellable;
        std::uint64_t begin = 0, end = 0, inode = 0;
        char rights[5]{};
        // NOLINTNEXTLINE(*-err34-c, *-string-to-number-conversion): the kernel's numbers fit
        while (std::fscanf(file_.get(), "%" SCNx64 "-%" SCNx64 " %4s %*s %*s %" SCNu64 "%*[^\n]", &begin,
                           &end, rights, &inode) == 4) {
            if (end > address)
                return ListedMapping{begin, end, rights[0] == 'r', rights[1] == 'w', inode != 0};
        }
        return std::nullopt;
    }

    std::unique_ptr<std::FILE, Close> file_;
};

// The kernel compares the page's first word, or adds nothing to it atomically, and tells if that faults.
bool futex_allows(std::uintptr_t page, Touch touch) {
    std::uint32_t unwatched = 0;
    const long result = touch == Touch::read
                            ? ::syscall(SYS_futex, page, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, &unwatched, 0)
                            : ::syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, 0, page,
                                        FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 2047));
    return result >= 0 || errno != EFAULT;
}

bool range_allows(std::uintptr_t begin, std::uintptr_t end, Touch touch) {
    begin -= begin % page_size();
    const int advice = touch == Touch::read ? populate_for_reading : populate_for_writing;
    if (::syscall(SYS_madvise, begin, end - begin, advice) == 0) return true;
    // That also fails on an older kernel, and for a device's memory.
    for (std::uintptr_t page = begin; page < end; page += page_size()) {
        if (!futex_allows(page, touch)) return false;
    }
    return true;
}

}  // namespace

bool mappings_allow(Bytes memory, Touch touch, const char* list) {
    const MappingList mappings(list);
    auto next = reinterpret_cast<std::uintptr_t>(memory.data());
    for (const std::uintptr_t end = next + memory.size(); next < end;) {
        const std::optional<ListedMapping> mapping = mappings.find(next);
        if (!mapping || mapping->begin > next || !mapping->readable) return false;
        if (touch == Touch::write && !mapping->writable) return false;
        next = std::min<std::uintptr_t>(mapping->end, end);
        // A mapping may be longer than its file.
        if (mapping->has_file && !range_allows(next - 1, next, Touch::read)) return false;
    }
    return true;
}

bool pages_allow(Bytes memory, Touch touch) {
    const auto begin = reinterpret_cast<std::uintptr_t>(memory.data());
    return memory.empty() || range_allows(begin, begin + memory.size(), touch);
}

// A survey that fails is repeated each time that the cost has doubled, since holes may get filled.
bool MappingCheck::admits(Bytes part, Touch touch) {
    const std::uint64_t cost = 1 + part.size() / bytes_worth_a_call;
    const std::uint64_t before = spent_.fetch_add(cost, std::memory_order_relaxed);
    const bool survey = std::bit_floor(before + cost) > std::max(before, calls_worth_a_survey - 1);
    if (survey && mappings_allow(region_, most_)) passed_.store(true, std::memory_order_relaxed);
    return passed() || pages_allow(part, touch);
}

}  // namespace srd
