// Owners of the kernel's resources.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/bytes.hpp"
#include "base/cancellation.hpp"
#include "base/clock.hpp"
#include "base/error.hpp"

namespace srd {

class Descriptor {
public:
    Descriptor() = default;
    explicit Descriptor(int fd) : fd_(fd) {}
    Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
    Descriptor& operator=(Descriptor other) noexcept {
        std::swap(fd_, other.fd_);
        return *this;
    }
    ~Descriptor() {
        if (fd_ >= 0) uncancelled(::close, fd_);
    }

    int get() const { return fd_; }
    explicit operator bool() const { return fd_ >= 0; }

private:
    int fd_ = -1;
};

inline std::size_t page_size() { return static_cast<std::size_t>(::getpagesize()); }

class Mapping {
public:
    Mapping() = default;
    // Shares the first `size` bytes of `fd`, or with no descriptor gives private zeroed memory.
    explicit Mapping(std::size_t size, int fd = -1) : size_(size) {
        const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
        base_ = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
        checked(base_ == MAP_FAILED ? -1 : 0, "mmap");
    }
    // Takes over what has been mapped already.
    explicit Mapping(MutableBytes mapped) : base_(mapped.data()), size_(mapped.size()) {}
    Mapping(Mapping&& other) noexcept : base_(std::exchange(other.base_, nullptr)), size_(other.size_) {}
    Mapping& operator=(Mapping other) noexcept {
        std::swap(base_, other.base_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~Mapping() {
        if (base_) ::munmap(base_, size_);
    }

    template <class T>
    T* as() const {
        return static_cast<T*>(base_);
    }
    MutableBytes bytes() const { return {as<std::byte>(), base_ ? size_ : 0}; }

private:
    void* base_ = nullptr;
    std::size_t size_ = 0;
};

// A descriptor that is readable from raise() until clear().
class EventDescriptor {
public:
    EventDescriptor() : fd_(checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

    int get() const { return fd_.get(); }
    void raise() { uncancelled(::eventfd_write, fd_.get(), 1); }
    void clear() {
        eventfd_t ignored;
        uncancelled(::eventfd_read, fd_.get(), &ignored);
    }

private:
    Descriptor fd_;
};

// Sleeps until one of `fds` is ready, a signal arrives or the deadline passes.
inline void wait_for(std::span<pollfd> fds, Time deadline) {
    const timespec timeout = to_timespec(std::max(deadline, Time{}) - Clock::now());
    uncancelled(::ppoll, fds.data(), fds.size(), deadline == never ? nullptr : &timeout, nullptr);
}

inline void wait_readable(int fd, Time deadline) {
    pollfd request{fd, POLLIN, 0};
    wait_for({&request, 1}, deadline);
}

}  // namespace srd
