// RDMA reads of accelerator memory, by IPC handles.
//
// The owner of a window puts its key and its allocation's handle in a slot in shared memory. The reader opens
// the handle, has its own accelerator copy, and then looks at the key again. If that is still there, the
// window was open throughout. So withdrawing a window waits for nobody.
#pragma once

#include <list>

#include "device/queue_pair.hpp"
#include "device/shm/layout.hpp"
#include "memory/ipc.hpp"

namespace srd::shm {

// Its key lacks the top bit, which those of cross-memory attach have.
inline bool is_ipc_window(const Window& window) { return window && window.key >> 63 == 0; }

// Our memory that one peer may read.
class IpcWindows {
public:
    explicit IpcWindows(IpcSlots& slots) : slots_(slots) {}

    // No window if every slot is taken, or the memory cannot be shared.
    Window expose(Ipc& ipc, Bytes memory);
    void withdraw(const Window& window);
    void withdraw_all();

private:
    IpcSlots& slots_;
    std::vector<bool> taken_;
    std::uint64_t serial_ = 0;
};

// Reads one peer's windows, one at a time, and keeps their handles open for the next.
class IpcReader {
public:
    // A process cannot open its own handles, and needs none.
    IpcReader(const IpcSlots& slots, bool same_process) : slots_(slots), same_process_(same_process) {}

    // Call it again with the same request until it gives a status.
    std::optional<Status> read(const Rdma& rdma);
    // Whether the accelerator has stopped writing our memory.
    bool is_still() const { return !copy_ || copy_->succeeded(); }
    // Closes the handles that have not been used since the last call, since the peer may have freed their
    // memory. False if it has nothing left.
    bool close_idle_handles();

private:
    struct Opened {
        const Ipc* by;
        Ipc::Handle handle;
        std::unique_ptr<Ipc::Import> import;
        bool used = true;
    };

    bool is_open(const Window& window) const;
    std::optional<Bytes> find_source(Ipc& ipc, const Rdma& rdma);
    std::optional<Bytes> map(Ipc& ipc, const Ipc::Handle& handle);

    const IpcSlots& slots_;
    bool same_process_;
    std::list<Opened> opened_;  // the latest first
    std::unique_ptr<Ipc::Copy> copy_;
};

}  // namespace srd::shm
