// A lock on some bytes, which every process of this user honours, wherever it has them mapped.
#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace srd {

// It passes on from a holder that is killed. Unrelated bytes may share it, so hold it briefly.
class HostLock {
public:
    // Throws if there is no System V shared memory, or if one holder has kept it for about a second.
    explicit HostLock(Bytes memory);
    HostLock(const HostLock&) = delete;
    HostLock& operator=(const HostLock&) = delete;
    ~HostLock() { unlock(); }

private:
    struct Table;

    void unlock();

    Table& table_;
    std::uint64_t held_ = 0;  // a bit for each stripe
};

}  // namespace srd
