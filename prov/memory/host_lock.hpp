// A lock on some bytes, which every process of this user honours, wherever it has them mapped.
#pragma once

#include <cstdint>

#include "memory/slice.hpp"

namespace srd {

// It passes on from a holder that is killed. Unrelated bytes may share it, so hold it briefly.
class HostLock {
public:
    // For all of the parts or none, and without waiting. Throws if one holder has kept it for about a second.
    // Where System V shared memory is forbidden, it stands for nothing.
    explicit HostLock(std::span<const Slice> parts);
    // False if another holds it now.
    explicit operator bool() const { return !busy_; }
    bool stands_for_nothing() const { return !table_; }
    HostLock(const HostLock&) = delete;
    HostLock& operator=(const HostLock&) = delete;
    ~HostLock() { unlock(); }

private:
    struct Table;

    void unlock();

    Table* table_;
    bool busy_ = false;
    std::uint64_t held_ = 0;  // a bit for each stripe
};

}  // namespace srd
