#include "device/efa/packet_buffers.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/log.hpp"

namespace srd::efa {
namespace {

constexpr std::size_t fewest_buffers = 16;
// The worker waits while they are pinned.
constexpr std::size_t most_buffers_at_once = 512;

std::atomic<std::size_t> extra_bytes_of_process = 0;

// Only there does a capability lift a limit of the kernel's. Its number is fixed.
bool is_in_first_user_namespace() {
    constexpr ino_t first = 0xeffffffd;
    struct stat own {};
    return ::stat("/proc/self/ns/user", &own) != 0 || own.st_ino == first;
}

}  // namespace

std::size_t lockable_bytes() {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
    __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
    ::syscall(SYS_capget, &header, sets);
    rlimit limit{};
    ::getrlimit(RLIMIT_MEMLOCK, &limit);
    const bool exempt = (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) && is_in_first_user_namespace();
    return exempt ? SIZE_MAX : limit.rlim_cur;
}

PacketBuffers::PacketBuffers(ProtectionDomain& domain, std::size_t size, std::size_t capacity)
    : domain_(domain), size_(size), capacity_(capacity), memory_(size * capacity) {
    // On a kernel before 5.13, a fork would otherwise leave the device with the child's copy of these pages.
    ::madvise(memory_.as<void>(), memory_.bytes().size(), MADV_DONTFORK);
    add(std::min(fewest_buffers, capacity));
}

PacketBuffers::~PacketBuffers() { extra_bytes_of_process -= extra_bytes_at(count()); }

void PacketBuffers::grow(std::size_t more) noexcept try {
    if (count() < capacity_) add(std::min({more, most_buffers_at_once, capacity_ - count()}));
} catch (const Error& error) {
    capacity_ = count();
    log::warn("an endpoint's queues will be shorter, since ", error.what());
} catch (const std::bad_alloc&) {  // the next try may do
}

void PacketBuffers::add(std::size_t more) {
    const std::size_t extra = extra_bytes_at(count() + more) - extra_bytes_at(count());
    if (extra > 0 && extra_bytes_of_process + extra > lockable_bytes() / 8)
        refuse(FI_ENOMEM, "the rest of the locked memory is left to the program; raise ulimit -l");
    const MutableBytes memory = memory_.bytes().subspan(count() * size_, more * size_);
    registration_of_.reserve(count() + more);
    registrations_.push_back(domain_.register_memory(memory, {.local_write = true}));
    registration_of_.resize(count() + more, registrations_.back().get());
    extra_bytes_of_process += extra;
}

}  // namespace srd::efa
