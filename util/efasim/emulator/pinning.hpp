// What the kernel's pinning makes of a program's memory: which it refuses, and where the device then finds
// it.
#pragma once

#include <memory>

#include "memory.hpp"

namespace efasim {

class PinnedMemory {
public:
    // These throw the driver's errno. A shared mapping that allows no access stands for an accelerator's
    // memory, and any file that can be mapped for a dma-buf, which starts at the file's position.
    static PinnedMemory of_program(std::uint64_t address, std::uint64_t length, bool writable);
    static PinnedMemory of_dma_buffer(int descriptor, std::uint64_t offset, std::uint64_t length);

    MutableBytes bytes() const { return bytes_; }
    bool is_of_program() const { return !own_view_; }
    // Against ulimit -l.
    std::size_t locked_size() const { return locked_size_; }

    // Before Linux 5.13, a parent that writes a private page after a fork gets a new one, and the device
    // keeps the old. This takes it that the parent writes them all.
    void lose_pages_to_child();

private:
    struct Unmap {
        std::size_t size;
        void operator()(std::byte* pages) const { ::munmap(pages, size); }
    };

    // Takes over these pages, from which the bytes start at `offset`.
    void move_to(void* pages, std::size_t offset, std::size_t length);

    MutableBytes bytes_;
    std::size_t locked_size_ = 0;
    std::unique_ptr<std::byte, Unmap> own_view_{nullptr, Unmap{0}};
};

}  // namespace efasim
