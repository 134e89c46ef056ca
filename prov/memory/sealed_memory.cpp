#include "memory/sealed_memory.hpp"

#include <fcntl.h>
#include <sys/stat.h>

namespace srd {

Descriptor create_shared_memory(std::size_t size) {
    Descriptor memory(checked(::memfd_create("srd", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
    checked(::ftruncate(memory.get(), static_cast<off_t>(size)), "ftruncate");
    checked(::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "sealing memory");
    return memory;
}

Mapping map_shared_memory(const Descriptor& memory, std::size_t size) {
    struct stat status {};
    checked(::fstat(memory.get(), &status), "fstat");
    const int seals = ::fcntl(memory.get(), F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || status.st_size != static_cast<off_t>(size))
        refuse(FI_EINVAL, "the peer's memory is unsealed or of the wrong size");
    return Mapping(size, memory.get());
}

Mapping map_sparse_memory(const Descriptor& memory, std::size_t size) {
    Mapping mapping = map_shared_memory(memory, size);
    ::madvise(mapping.as<void>(), size, MADV_NOHUGEPAGE);
    return mapping;
}

}  // namespace srd
