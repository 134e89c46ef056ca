#include "memory/mapped_heap.hpp"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include "memory/sealed_memory.hpp"

namespace srd {
namespace {

// A file would be made at any size, and fail only when it is touched. Past the limit on files, it raises a
// signal.
std::size_t checked_heap_size(std::size_t size) {
    if (size == 0) refuse(FI_EINVAL, "cannot map 0 bytes; ask for at least 1");
    struct sysinfo host {};
    rlimit files{};
    checked(::sysinfo(&host), "sysinfo");
    checked(::getrlimit(RLIMIT_FSIZE, &files), "getrlimit");
    if (size / host.mem_unit > host.totalram + host.totalswap)
        refuse(FI_ENOMEM, "cannot map ", size, " bytes, which is more than this host has");
    if (MappedHeap::file_size(size) > files.rlim_cur)
        refuse(FI_ENOMEM, "cannot map ", size, " bytes; ask for fewer, or raise ulimit -f");
    return size;
}

}  // namespace

MappedHeap::MappedHeap(std::size_t size)
    : size_(checked_heap_size(size)),
      file_(create_shared_memory(file_size(size))),
      mapping_(file_size(size), file_.get()) {
    ::madvise(mapping_.as<void>(), mapping_.bytes().size(),
              MADV_HUGEPAGE);  // if this is refused, small pages will do
    state_in(mapping_) = HeapState::open;
}

// Peers may keep their mappings for a while, but not the pages.
MappedHeap::~MappedHeap() {
    state_in(mapping_) = HeapState::gone;
    ::madvise(mapping_.as<void>(), mapping_.bytes().size(), MADV_REMOVE);
}

void MappedHeap::withdraw() {
    open_ = false;
    state_in(mapping_) = HeapState::withdrawn;
}

}  // namespace srd
