#include "device/shm/ipc_windows.hpp"

#include <algorithm>
#include <bit>

#include "base/log.hpp"
#include "memory/accelerator.hpp"

namespace srd::shm {
namespace {

constexpr std::size_t ipc_slot_count = std::tuple_size_v<IpcSlots>;
constexpr std::size_t max_open_handles = 32;

using HandleWords = std::array<std::uint64_t, IpcSlot::handle_words>;

std::size_t ipc_slot_of(const Window& window) { return window.key % ipc_slot_count; }

bool overlap(const Ipc::Handle& one, const Ipc::Handle& other) {
    return one.base - other.base < other.size || other.base - one.base < one.size;
}

}  // namespace

Window IpcWindows::expose(Ipc& ipc, Bytes memory) {
    const std::size_t index = std::find(taken_.begin(), taken_.end(), false) - taken_.begin();
    const auto handle = index < slots_.size() ? ipc.export_allocation(memory) : std::nullopt;
    if (!handle) return {};
    taken_.resize(std::max(taken_.size(), index + 1));
    taken_[index] = true;
    IpcSlot& slot = slots_[index];
    std::ranges::copy(std::bit_cast<HandleWords>(*handle), slot.handle.begin());
    const Window window{reinterpret_cast<std::uintptr_t>(memory.data()), ++serial_ * ipc_slot_count + index};
    slot.key = window.key;
    return window;
}

void IpcWindows::withdraw(const Window& window) {
    slots_[ipc_slot_of(window)].key = 0;
    taken_[ipc_slot_of(window)] = false;
}

void IpcWindows::withdraw_all() {
    for (std::uint64_t index = 0; index < taken_.size(); ++index) withdraw({.key = index});
}

std::optional<Status> IpcReader::read(const Rdma& rdma) try {
    if (!copy_) {
        Ipc& ipc = *rdma.local.accelerator()->ipc();
        const std::optional<Bytes> source = find_source(ipc, rdma);
        if (!source) return std::nullopt;
        if (source->empty()) return Status::remote_access;
        copy_ = ipc.start_copy(rdma.local.start, *source);
    }
    const std::optional<bool> succeeded = copy_->succeeded();
    if (!succeeded) return std::nullopt;
    copy_ = nullptr;
    return *succeeded && is_open(rdma.remote) ? Status::ok : Status::remote_access;
} catch (const std::exception& error) {
    log::info("a peer's accelerator memory is staged, since ", error.what());
    return Status::local_access;
}

bool IpcReader::is_open(const Window& window) const { return slots_[ipc_slot_of(window)].key == window.key; }

// Nothing while its handle is being opened, and empty if it cannot be read.
std::optional<Bytes> IpcReader::find_source(Ipc& ipc, const Rdma& rdma) {
    if (!is_open(rdma.remote)) return Bytes();
    HandleWords words{};
    std::ranges::copy(slots_[ipc_slot_of(rdma.remote)].handle, words.begin());
    if (!is_open(rdma.remote)) return Bytes();  // the words may be of two handles
    const auto handle = std::bit_cast<Ipc::Handle>(words);
    const std::optional<Bytes> whole =
        same_process_ ? Bytes(reinterpret_cast<const std::byte*>(handle.base), handle.size)
                      : map(ipc, handle);
    if (!whole) return std::nullopt;
    const std::uint64_t offset = rdma.remote.address + rdma.offset - handle.base;
    return fits_within(offset, rdma.local.size, whole->size()) ? whole->subspan(offset, rdma.local.size)
                                                               : Bytes();
}

std::optional<Bytes> IpcReader::map(Ipc& ipc, const Ipc::Handle& handle) {
    const auto known = std::ranges::find_if(
        opened_, [&](const Opened& other) { return other.by == &ipc && other.handle.id == handle.id; });
    if (known != opened_.end()) {
        opened_.splice(opened_.begin(), opened_, known);
    } else {
        // What was at these addresses has been freed.
        opened_.remove_if(
            [&](const Opened& old) { return old.handle.id != handle.id && overlap(old.handle, handle); });
        if (opened_.size() == max_open_handles) opened_.pop_back();
        opened_.push_front({&ipc, handle, ipc.import(handle)});
    }
    const std::optional<Bytes> memory = opened_.front().import->memory();
    // One that was refused grows old, and so is tried again.
    if (!memory || !memory->empty()) opened_.front().used = true;
    return memory;
}

bool IpcReader::close_idle_handles() {
    if (!copy_) opened_.remove_if([](Opened& opened) { return !std::exchange(opened.used, false); });
    return copy_ || !opened_.empty();
}

}  // namespace srd::shm
