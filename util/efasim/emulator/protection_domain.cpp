#include "protection_domain.hpp"

#include <infiniband/verbs.h>

#include "copies.hpp"

namespace efasim {

std::ostream& operator<<(std::ostream& stream, const Buffer& buffer) {
    return stream << srd::concat("the buffer of ", buffer.length, " bytes at 0x", std::hex, buffer.address,
                                 " with key 0x", buffer.key);
}

std::optional<MutableBytes> EmulatedPd::locate(const Buffer& buffer, unsigned access) const {
    const auto found = regions.find(buffer.key);
    if (found == regions.end()) return std::nullopt;
    const EmulatedMr& region = found->second;
    const std::uint64_t heeded =
        Config::current().has(Quirk::short_addresses) ? (1ULL << 48) - 1 : UINT64_MAX;
    const std::uint64_t offset = (buffer.address - region.address) & heeded;
    const MutableBytes memory = region.memory.bytes();
    if ((access & ~region.access) || !srd::fits_within(offset, buffer.length, memory.size()))
        return std::nullopt;
    return memory.subspan(offset, buffer.length);
}

std::string EmulatedPd::fault_in(std::span<const Buffer> buffers, unsigned access) const {
    for (const Buffer& buffer : buffers) {
        if (buffer.length == 0 && &buffer != buffers.data()) continue;
        if (!regions.contains(buffer.key))
            return srd::concat(buffer, " is not registered in this protection domain");
        if (!locate(buffer, 0)) return srd::concat(buffer, " is not within that key's region");
        if (!locate(buffer, access)) return srd::concat(buffer, " needs IBV_ACCESS_LOCAL_WRITE");
    }
    return "its buffer has been freed, unmapped or protected";
}

bool EmulatedPd::note_use(const Buffer& buffer) const {
    const auto memory = buffer.length > 0 ? locate(buffer, 0) : std::nullopt;
    if (!memory || !regions.at(buffer.key).memory.is_of_program()) return true;
    Copies::of_process().count_unless_marked(*memory);
    return !is_freed(*memory);
}

}  // namespace efasim
