#include "device/shm/single_copy.hpp"

#include <sys/uio.h>

#include <atomic>

#include "base/log.hpp"
#include "base/random.hpp"

namespace srd::shm {
namespace {

// A key's low 16 bits are its index.
constexpr std::size_t table_size = 1 << 16;

std::uint16_t index_of(const Window& window) { return static_cast<std::uint16_t>(window.key); }

}  // namespace

WindowTable::WindowTable()
    : keys_(table_size * sizeof(std::uint64_t)), serial_(unguessable<std::uint64_t>()) {}

Window WindowTable::expose(Bytes memory) {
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
}

void WindowTable::withdraw(const Window& window) {
    std::atomic_ref(keys_.as<std::uint64_t>()[index_of(window)]).exchange(0);  // before the buffer is reused
    free_.push_back(index_of(window));
}

Status RemoteWindows::read(const Window& window, std::uint64_t offset, MutableBytes into) const {
    std::uint64_t key = 0;
    const iovec local[] = {{into.data(), into.size()}, {&key, sizeof key}};
    const iovec remote[] = {{reinterpret_cast<void*>(window.address + offset), into.size()},
                            {reinterpret_cast<void*>(table + index_of(window) * sizeof key), sizeof key}};
    if (::process_vm_readv(process, local, 2, remote, 2, 0) < 0 && errno != EFAULT) {
        log::info("cross-memory attach to process ", process, " failed with errno ", errno,
                  "; copying twice instead");
        return Status::unsupported;
    }
    return key == window.key ? Status::ok : Status::remote_access;
}

}  // namespace srd::shm
