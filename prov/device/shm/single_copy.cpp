#include "device/shm/single_copy.hpp"

#include <sys/uio.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/log.hpp"
#include "base/random.hpp"

namespace srd::shm {
namespace {

// A key's low 16 bits are its index.
constexpr std::size_t table_size = 1 << 16;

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

Window WindowTable::expose(Bytes memory) try {
    if (free_.empty()) {
        if (used_ == table_size) return {};
        if (free_.capacity() == used_) free_.reserve(2 * used_ + 1);  // so that withdraw() cannot fail
        free_.push_back(static_cast<std::uint16_t>(used_++));
    }
    const Window window{reinterpret_cast<std::uint64_t>(memory.data()),
                        1ULL << 63 | ++serial_ << 16 | free_.back()};
    free_.pop_back();
    keys_.as<std::uint64_t>()[index_of(window)] = window.key;
    return window;
} catch (const std::bad_alloc&) {
    return {};
}

void WindowTable::withdraw(const Window& window) {
    std::atomic_ref(keys_.as<std::uint64_t>()[index_of(window)]).exchange(0);  // before the buffer is reused
    free_.push_back(index_of(window));
}

bool PeerProcess::dead() const {
    pollfd death{pidfd.get(), POLLIN, 0};
    return uncancelled(::poll, &death, 1, 0) > 0;
}

Status PeerProcess::read(const Rdma& rdma) const {
    std::uint64_t key = 0;
    const iovec local[] = {{rdma.local.start, rdma.local.size}, {&key, sizeof key}};
    const iovec remote[] = {
        {reinterpret_cast<void*>(rdma.remote.address + rdma.offset), rdma.local.size},
        {reinterpret_cast<void*>(window_table + index_of(rdma.remote) * sizeof key), sizeof key}};
    if (refused(::process_vm_readv(id, local, 2, remote, 2, 0))) return Status::unsupported;
    return key == rdma.remote.key ? Status::ok : Status::remote_access;
}

Status PeerProcess::write(const Rdma& rdma, WriteSlots& its_slots) const {
    static_assert(offsetof(WriteSlot, length) == offsetof(iovec, iov_len));
    if (dead()) return Status::no_destination;  // its id may be another's by now
    WriteSlot& slot = its_slots[index_of(rdma.remote) % its_slots.size()];
    const iovec local{rdma.local.start, rdma.local.size};
    ssize_t written = 0;
    slot.writing = 1;
    if (slot.key == rdma.remote.key && fits_within(rdma.offset, local.iov_len, slot.length)) {
        slot.address = rdma.remote.address + rdma.offset;
        written = ::process_vm_writev(id, &local, 1, reinterpret_cast<const iovec*>(&slot), 1, 0);
    }
    slot.writing = 0;
    if (refused(written)) return Status::unsupported;
    return written == static_cast<ssize_t>(rdma.local.size) ? Status::ok : Status::remote_access;
}

Window WriteWindows::expose(WriteSlots& slots, MutableBytes memory) {
    for (std::size_t index = 0; index < slots.size(); ++index) {
        // A writer that was stopped may still come back to its slot.
        if (taken_[index] || slots[index].writing) continue;
        taken_[index] = true;
        const Window window{reinterpret_cast<std::uint64_t>(memory.data()), ++serial_ << 16 | index};
        slots[index].length = memory.size();
        slots[index].key = window.key;
        return window;
    }
    return {};
}

bool WriteWindows::withdraw(WriteSlots& slots, const Window& window, const PeerProcess& writer) {
    if (!taken_[index_of(window)]) return true;
    WriteSlot& slot = slots[index_of(window)];
    slot.key = 0;
    slot.length = 0;
    if (slot.writing && !writer.dead() && may_be_running(writer.id)) return false;
    taken_[index_of(window)] = false;
    return true;
}

void WriteWindows::withdraw_all(WriteSlots& slots, const PeerProcess& writer) {
    for (std::uint64_t index = 0; index < slots.size(); ++index) {
        while (!withdraw(slots, {.key = index}, writer)) pause_for(10us);
    }
}

}  // namespace srd::shm
