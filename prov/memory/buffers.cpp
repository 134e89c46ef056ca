#include "memory/buffers.hpp"

#include <atomic>

namespace srd {
namespace {

template <class Word>
bool store_front(MutableBytes& to, Bytes& from) {
    if (to.size() < sizeof(Word) || reinterpret_cast<std::uintptr_t>(to.data()) % sizeof(Word) != 0)
        return false;
    std::atomic_ref(*reinterpret_cast<Word*>(to.data())).store(*take<Word>(from), std::memory_order_release);
    to = to.subspan(sizeof(Word));
    return true;
}

}  // namespace

// Each aligned word is stored whole, so a program that polls one never sees half of it.
bool Buffers::write_ascending(Bytes from) const {
    if (accelerator_) return write(0, from);
    return for_each_run(0, from.size(), [&](const Part& part, std::size_t done) {
        MutableBytes run(part.start, part.size);
        for (Bytes rest = from.subspan(done); !run.empty();) {
            if (!store_front<std::uint64_t>(run, rest) && !store_front<std::uint32_t>(run, rest) &&
                !store_front<std::uint16_t>(run, rest))
                store_front<std::uint8_t>(run, rest);
        }
        return true;
    });
}

}  // namespace srd
