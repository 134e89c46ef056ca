#include "memory.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>

namespace efasim {
namespace {

// MADV_POPULATE_READ and MADV_POPULATE_WRITE, which Linux has from 5.14.
constexpr int populate_read = 22, populate_write = 23;

// Any thread's id names the process, even once the first has ended.
constinit thread_local pid_t own_thread = 0;

}  // namespace

void note_new_process() { own_thread = 0; }

bool dma(MutableBytes to, Bytes from) {
    if (from.empty()) return true;
    const iovec target{to.data(), from.size()}, source{const_cast<std::byte*>(from.data()), from.size()};
    if (own_thread == 0) own_thread = static_cast<pid_t>(::syscall(SYS_gettid));
    // Not through libc, where a sanitizer would take the device's access for the program's.
    const long copied = ::syscall(SYS_process_vm_readv, own_thread, &target, 1UL, &source, 1UL, 0UL);
    if (copied >= 0 || errno == EFAULT) return copied == std::ssize(from);
    // Containers may forbid the call.
    const auto address = [](const iovec& part) { return reinterpret_cast<std::uintptr_t>(part.iov_base); };
    if (!can_pin(address(source), from.size(), false) || !can_pin(address(target), from.size(), true))
        return false;
    std::memcpy(to.data(), from.data(), from.size());
    return true;
}

bool dma_in_order(MutableBytes to, Bytes from) {
    if (!from.empty() && !can_pin(address_of(to.data()), from.size(), true)) return false;
    for (std::size_t at = 0; at < from.size();) {
        std::uint64_t word = 0;
        if (address_of(&to[at]) % sizeof word == 0 && from.size() - at >= sizeof word) {
            std::memcpy(&word, &from[at], sizeof word);
            std::atomic_ref(*reinterpret_cast<std::uint64_t*>(&to[at]))
                .store(word, std::memory_order_release);
            at += sizeof word;
        } else {
            std::atomic_ref(to[at]).store(from[at], std::memory_order_release);
            ++at;
        }
    }
    return true;
}

bool can_pin(std::uint64_t address, std::uint64_t length, bool writable) {
    const std::size_t slack = address % MappedRing::page_size();
    const MutableBytes pages = memory_at(address - slack, length + slack);
    const int advice = writable ? populate_write : populate_read;
    if (::madvise(pages.data(), 0, advice) != 0) return ::msync(pages.data(), pages.size(), MS_ASYNC) == 0;
    return ::madvise(pages.data(), pages.size(), advice) == 0;
}

MappedRing::MappedRing(int file, std::size_t size)
    : size_(srd::round_up(std::max<std::size_t>(size, 1), page_size())),
      offset_(srd::checked(::lseek(file, 0, SEEK_END), "lseek")) {
    srd::checked(::ftruncate(file, static_cast<off_t>(key() + size_)), "making room for a ring");
    void* const pages = ::mmap(nullptr, page_size() + size_, PROT_READ | PROT_WRITE, MAP_SHARED, file,
                               static_cast<off_t>(offset_));
    srd::checked(pages == MAP_FAILED ? -1 : 0, "mapping a ring");
    pages_ = static_cast<std::byte*>(pages);
}

MappedRing::~MappedRing() {
    ::madvise(pages_, page_size() + size_, MADV_REMOVE);
    ::munmap(pages_, page_size() + size_);
}

}  // namespace efasim
