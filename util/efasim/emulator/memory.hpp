// The program's memory as the device reaches it, and the device's memory as the program maps it.
#pragma once

#include <atomic>

#include "base/bytes.hpp"
#include "base/descriptor.hpp"

namespace efasim {

using srd::Bytes;
using srd::MutableBytes;

// A forked child has to call this before its first dma().
void note_new_process();

// Copies `from` to the start of `to`. It gives false, where memcpy would crash, if either is not mapped.
[[nodiscard]] bool dma(MutableBytes to, Bytes from);

// The same, and whoever sees a byte also sees those before it. The kernel's copy does not promise that.
[[nodiscard]] bool dma_in_order(MutableBytes to, Bytes from);

// Faults pages in as pinning them would, and says whether they allow the access.
bool can_pin(std::uint64_t address, std::uint64_t length, bool writable);

inline MutableBytes memory_at(std::uint64_t address, std::size_t length) {
    return {reinterpret_cast<std::byte*>(address), length};
}

inline std::uint64_t address_of(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory); }

// A ring and the page with its doorbell, at the end of a context's file. The keys are offsets to mmap.
class MappedRing {
public:
    // The doorbells of a real device share their pages.
    static constexpr std::uint32_t doorbell_offset = 0x140;

    MappedRing(int file, std::size_t size);
    MappedRing(const MappedRing&) = delete;
    ~MappedRing();

    std::uint64_t doorbell_key() const { return offset_; }
    std::uint64_t key() const { return offset_ + page_size(); }
    std::size_t mapped_size() const { return size_; }

    std::byte* entries() const { return pages_ + page_size(); }
    std::atomic_ref<std::uint32_t> doorbell() const {
        return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(pages_ + doorbell_offset));
    }

    static std::size_t page_size() { return ::getpagesize(); }

private:
    std::size_t size_;
    std::uint64_t offset_;
    std::byte* pages_;
};

}  // namespace efasim
