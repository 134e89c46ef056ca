// RDMA between processes, by cross-memory attach.
//
// Reads: the owner of a window keeps its key in a table in private memory. A reader fetches that entry after
// the data, in the same system call. If it still holds the key, then the window was open throughout and the
// process is the one that we met. So withdrawing a window waits for nobody.
//
// Writes: the kernel takes the length of the write from a slot in shared memory. The owner withdraws the
// window by zeroing that, and then waits only for a writer that may be inside the system call: not for one
// that is stopped. The call itself ends by saying that it is over, since a signal or a freezer catches the
// writer just as it returns. And it does not wait for a page on either side (presence.hpp).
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
    Window expose(MutableBytes memory);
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
    bool withdraw_all(WriteSlots& slots, const PeerProcess& writer);

private:
    bool may_be_inside(const PeerProcess& writer);

    std::bitset<std::tuple_size_v<WriteSlots>> taken_;
    std::uint64_t serial_ = 0;
    Time found_running_at_{};
};

// Whether valgrind's memcheck runs this process. It would take what a peer writes for uninitialised.
bool under_memcheck();

}  // namespace srd::shm
