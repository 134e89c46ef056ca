// Keeps a cross-memory copy from waiting for a page, which on a file system that has hung is for ever.
//
// So the owner of a window brings its pages in, and if anyone hangs it is the owner. That is nearly free, but
// it vouches only for a window's first bytes, and for a moment. For the rest the copier asks the kernel,
// which costs a few percent of the copy. What is absent then goes through the ring.
#pragma once

#include <sys/types.h>

#include "device/queue_pair.hpp"

namespace srd::shm {

// Waits for every page to be fit for that access. It changes no byte.
void bring_in(MutableBytes memory, Direction direction);

// For the owner. Gives the bits of the window's key that say when.
inline constexpr unsigned vouching_shift = 43;
std::uint64_t vouch_for(MutableBytes memory, Direction direction);

// For the copier.
bool is_present(pid_t owner, const Rdma& rdma);

}  // namespace srd::shm
