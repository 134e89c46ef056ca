#include "io_uring_registrar.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>

#include <numeric>

namespace bench {
namespace {

using srd::checked;

// One of the ring's shared parts.
class RingPart {
public:
    RingPart(int ring, off_t part, std::size_t size)
        : start_(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, part)), size_(size) {
        checked(start_ == MAP_FAILED ? -1 : 0, "mapping io_uring's queues");
    }
    RingPart(const RingPart&) = delete;
    RingPart& operator=(const RingPart&) = delete;
    ~RingPart() { ::munmap(start_, size_); }

    template <class T>
    T& at(std::size_t offset) const {
        return *reinterpret_cast<T*>(static_cast<std::byte*>(start_) + offset);
    }

private:
    void* start_;
    std::size_t size_;
};

}  // namespace

IoUringRegistrar::IoUringRegistrar(std::uint32_t capacity)
    : ring_(static_cast<int>(checked(::syscall(SYS_io_uring_setup, 1, &layout_), "io_uring_setup"))),
      capacity_(capacity),
      free_slots_(capacity) {
    std::iota(free_slots_.begin(), free_slots_.end(), 0);
    const std::vector<iovec> empty(capacity);
    checked(::syscall(SYS_io_uring_register, ring_.get(), IORING_REGISTER_BUFFERS, empty.data(), capacity),
            "io_uring's table of buffers");
}

srd::SharedRegistration IoUringRegistrar::register_memory(srd::MutableBytes memory, srd::Rights /*rights*/) {
    const std::lock_guard lock(mutex_);
    if (free_slots_.empty()) srd::refuse(FI_ENOMEM, "all ", capacity_, " of io_uring's buffers are in use");
    const std::uint32_t slot = free_slots_.back();
    if (fill_slot(slot, memory) < 0)
        checked(-1, errno == ENOMEM ? "cannot pin so much; raise ulimit -l" : "cannot pin");
    free_slots_.pop_back();
    ++made_;
    return {new srd::Registration{memory, slot, slot}, [this](const srd::Registration* ended) {
                const std::lock_guard ending(mutex_);
                fill_slot(ended->local_key, {});
                free_slots_.push_back(ended->local_key);
                delete ended;
            }};
}

long IoUringRegistrar::fill_slot(std::uint32_t slot, srd::MutableBytes memory) {
    const iovec buffer{memory.data(), memory.size()};
    // IORING_REGISTER_BUFFERS_UPDATE and its argument, which older headers lack.
    constexpr int update_buffers = 16;
    const struct {
        std::uint64_t offset;
        const iovec* data;
        std::uint64_t tags, count;
    } update{slot, &buffer, 0, 1};
    return ::syscall(SYS_io_uring_register, ring_.get(), update_buffers, &update, sizeof update);
}

// One request at a time, so the system call orders every access to the queues.
std::byte IoUringRegistrar::read_pinned(const srd::Registration& registration, const std::byte* address) {
    const srd::Descriptor file(checked(::memfd_create("pinned", MFD_CLOEXEC), "memfd_create"));
    const RingPart queues(ring_.get(), IORING_OFF_SQ_RING, layout_.sq_off.array + sizeof(std::uint32_t));
    const RingPart requests(ring_.get(), IORING_OFF_SQES, sizeof(io_uring_sqe));

    io_uring_sqe& request = requests.at<io_uring_sqe>(0) = {};
    request.opcode = IORING_OP_WRITE_FIXED;
    request.fd = file.get();
    request.addr = reinterpret_cast<std::uintptr_t>(address);
    request.len = 1;
    request.buf_index = static_cast<std::uint16_t>(registration.local_key);
    ++queues.at<std::uint32_t>(layout_.sq_off.tail);
    checked(::syscall(SYS_io_uring_enter, ring_.get(), 1, 1, IORING_ENTER_GETEVENTS, nullptr, 0),
            "io_uring_enter");
    ++queues.at<std::uint32_t>(layout_.cq_off.head);

    std::byte value{};
    if (::pread(file.get(), &value, 1, 0) != 1) srd::refuse(FI_EIO, "io_uring could not read its buffer");
    return value;
}

}  // namespace bench
