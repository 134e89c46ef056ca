// RDMA between processes, by cross-memory attach.
//
// Reads: the owner of a window keeps its key in a table in private memory. A reader fetches that entry after
// the data, in the same system call. If it still holds the key, then the window was open throughout and the
// process is the one that we met. So withdrawing a window waits for nobody.
//
// Writes: the kernel takes the length of the write from a slot in shared memory. The owner withdraws the
// window by zeroing that, and then waits only for a writer that may be inside the system call: not for one
// that is stopped.
#pragma once

#include <sys/types.h>

#include <bitset>
#include <vector>

#include "base/descriptor.hpp"
#include "device/queue_pair.hpp"
#include "device/shm/layout.hpp"

namespace srd::shm {

class WindowTable {
public:
    WindowTable();

    std::uint64_t address() const { return reinterpret_cast<std::uint64_t>(keys_.as<void>()); }
    // No window if the table is full.
    Window expose(Bytes memory);
    void withdraw(const Window& window);

private:
    Mapping keys_;
    std::vector<std::uint16_t> free_;
    std::size_t used_ = 0;
    std::uint64_t serial_;
};

// The process at the other end of a link.
struct PeerProcess {
    pid_t id = 0;  // 0 if it is not visible to us
    Descriptor pidfd;
    std::uint64_t window_table = 0;

    bool dead() const;
    // Status::unsupported says that its memory is closed to us.
    Status read(const Rdma& rdma) const;
    Status write(const Rdma& rdma, WriteSlots& its_slots) const;
};

// Our memory that one peer may write.
class WriteWindows {
public:
    // No window if every slot is taken.
    Window expose(WriteSlots& slots, MutableBytes memory);
    // False while the writer may be inside the system call.
    bool withdraw(WriteSlots& slots, const Window& window, const PeerProcess& writer);
    // This one waits, which it need do only for a link that is cut off from a writer that lives.
    void withdraw_all(WriteSlots& slots, const PeerProcess& writer);

private:
    std::bitset<std::tuple_size_v<WriteSlots>> taken_;
    std::uint64_t serial_ = 0;
};

}  // namespace srd::shm
