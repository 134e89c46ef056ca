// RDMA read between processes, by cross-memory attach.
//
// The owner of a window keeps its key in a table in private memory. A reader fetches that entry after the
// data, in the same system call. If it still holds the key, then the window was open throughout and the
// process is the one that we met. No process ever writes to another, so taking a buffer back waits for
// nobody.
#pragma once

#include <sys/types.h>

#include <vector>

#include "base/descriptor.hpp"
#include "device/queue_pair.hpp"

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

struct RemoteWindows {
    pid_t process = 0;
    std::uint64_t table = 0;

    Status read(const Window& window, std::uint64_t offset, MutableBytes into) const;
};

}  // namespace srd::shm
