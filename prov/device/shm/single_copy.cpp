#include "device/shm/single_copy.hpp"

#include <sys/uio.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "base/log.hpp"
#include "base/random.hpp"
#include "device/shm/presence.hpp"

namespace srd::shm {
namespace {

// A key's low 16 bits are its index.
constexpr std::size_t table_size = 1 << 16;
// A table that has used more gives its memory back when it is empty again.
constexpr std::size_t usual_windows = 4096;

Window open_window(MutableBytes memory, Direction direction, std::uint64_t serial, std::size_t index) {
    return {reinterpret_cast<std::uint64_t>(memory.data()),
            1ULL << 63 | vouch_for(memory, direction) | (serial << 16) % (1ULL << vouching_shift) | index};
}

std::uint16_t index_of(const Window& window) { return static_cast<std::uint16_t>(window.key); }

bool refused(ssize_t result) {
    if (result >= 0 || errno == EFAULT) return false;
    log::info("cross-memory attach failed with errno ", errno, "; copying twice instead");
    return true;
}

// False once every thread has stopped, which none does inside a system call. True if we cannot tell.
bool may_be_running(pid_t process) try {
    const Uncancellable uncancellable;
    std::error_code error;
    for (const auto& thread :
         std::filesystem::directory_iterator(concat("/proc/", process, "/task"), error)) {
        std::string status;
        std::getline(std::ifstream(thread.path() / "stat"), status);
        const std::size_t name_end = status.rfind(") ");
        if (name_end != std::string::npos && !std::strchr("TtZX", status[name_end + 2])) return true;
    }
    return error && ::kill(process, 0) == 0;
} catch (const std::exception&) {
    return true;
}

}  // namespace

WindowTable::WindowTable()
    : keys_(table_size * sizeof(std::uint64_t)), serial_(unguessable<std::uint64_t>()) {}

Window WindowTable::expose(MutableBytes memory) try {
    if (free_.empty()) {
        if (used_ == table_size) return {};
        if (free_.capacity() == used_) free_.reserve(2 * used_ + 1);  // so that withdraw() cannot fail
        free_.push_back(static_cast<std::uint16_t>(used_++));
    }
    const Window window = open_window(memory, Direction::read, ++serial_, free_.back());
    free_.pop_back();
    keys_.as<std::uint64_t>()[index_of(window)] = window.key;
    return window;
} catch (const std::bad_alloc&) {
    return {};
}

void WindowTable::withdraw(const Window& window) {
    std::atomic_ref(keys_.as<std::uint64_t>()[index_of(window)]).store(0, std::memory_order_relaxed);
    // No store to the buffer may pass that one. On arm64, an exchange would not see to it.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    free_.push_back(index_of(window));
    if (used_ <= usual_windows || free_.size() < used_) return;
    ::madvise(keys_.as<void>(), keys_.bytes().size(), MADV_DONTNEED);
    free_ = std::vector<std::uint16_t>();
    used_ = 0;
}

bool PeerProcess::dead() const {
    pollfd death{pidfd.get(), POLLIN, 0};
    return uncancelled(::poll, &death, 1, 0) > 0;
}

Status PeerProcess::read(const Rdma& rdma) const {
    if (!is_present(id, rdma)) return Status::remote_access;
    std::uint64_t key = 0;
    const iovec local[] = {{rdma.local.start, rdma.local.size}, {&key, sizeof key}};
    const iovec remote[] = {
        {reinterpret_cast<void*>(rdma.remote.address + rdma.offset), rdma.local.size},
        {reinterpret_cast<void*>(window_table + index_of(rdma.remote) * sizeof key), sizeof key}};
    if (refused(::process_vm_readv(id, local, 2, remote, 2, 0))) return Status::unsupported;
    return key == rdma.remote.key ? Status::ok : Status::remote_access;
}

Status PeerProcess::write(const Rdma& rdma, WriteSlots& its_slots) const {
    static_assert(sizeof(WriteSlot::Range) == sizeof(iovec) &&
                  offsetof(WriteSlot::Range, length) == offsetof(iovec, iov_len));
    bring_in(rdma.local.bytes(), Direction::read);
    if (dead()) return Status::no_destination;  // its id may be another's by now
    if (!is_present(id, rdma)) return Status::remote_access;
    WriteSlot& slot = its_slots[index_of(rdma.remote) % its_slots.size()];
    std::uint8_t over = 0;
    const iovec local[] = {{rdma.local.start, rdma.local.size}, {&over, sizeof over}};
    ssize_t written = 0;
    // The length goes in before the key is checked, so that it cannot undo a withdrawal.
    slot.payload.address = rdma.remote.address + rdma.offset;
    slot.payload.length = rdma.local.size;
    slot.writing = 1;
    if (slot.key == rdma.remote.key && fits_within(rdma.offset, rdma.local.size, slot.size))
        written = ::process_vm_writev(id, local, 2, reinterpret_cast<const iovec*>(&slot), 2, 0);
    slot.writing = 0;
    if (refused(written)) return Status::unsupported;
    return written == static_cast<ssize_t>(rdma.local.size + sizeof over) ? Status::ok
                                                                          : Status::remote_access;
}

Window WriteWindows::expose(WriteSlots& slots, MutableBytes memory) {
    for (std::size_t index = 0; index < slots.size(); ++index) {
        WriteSlot& slot = slots[index];
        // A writer that was stopped may still come back to its slot.
        if (taken_[index] || slot.writing) continue;
        taken_[index] = true;
        const Window window = open_window(memory, Direction::write, ++serial_, index);
        slot.writing_itself.address = reinterpret_cast<std::uint64_t>(&slot.writing);
        slot.writing_itself.length = sizeof slot.writing;
        slot.size = memory.size();
        slot.key = window.key;
        return window;
    }
    return {};
}

bool WriteWindows::withdraw(WriteSlots& slots, const Window& window, const PeerProcess& writer) {
    if (!taken_[index_of(window)]) return true;
    WriteSlot& slot = slots[index_of(window)];
    slot.key = 0;
    slot.payload.length = 0;
    slot.writing_itself.length = 0;  // a writer that was stopped may make its call when the slot is unmapped
    if (slot.writing && may_be_inside(writer)) return false;
    taken_[index_of(window)] = false;
    return true;
}

bool WriteWindows::withdraw_all(WriteSlots& slots, const PeerProcess& writer) {
    for (std::uint64_t index = 0; index < slots.size(); ++index) withdraw(slots, {.key = index}, writer);
    return taken_.none();
}

// Finding out is slow, and each poll asks.
bool WriteWindows::may_be_inside(const PeerProcess& writer) {
    if (Clock::now() < found_running_at_ + 1ms) return true;
    if (writer.dead() || !may_be_running(writer.id)) return false;
    found_running_at_ = Clock::now();
    return true;
}

bool under_memcheck() {
    const char* const preloaded = std::getenv("LD_PRELOAD");
    return preloaded && std::strstr(preloaded, "vgpreload_memcheck");
}

}  // namespace srd::shm
