// The library's own functions, which a benchmark finds with dlsym(), and its free().
#include <dlfcn.h>

#include "emulator/copies.hpp"
#include "emulator/nic.hpp"

namespace efasim {
namespace {

std::uint64_t count_named(std::string_view name) {
    const auto of = Opening::count_of_process;
    if (name == "copied_bytes") return Copies::of_process().bytes();
    if (name == "bytes")
        return of(Count::send_bytes) + of(Count::datagram_bytes) + of(Count::read_bytes) +
               of(Count::write_bytes);
    const auto found = std::ranges::find(count_names, name);
    return found == count_names.end() ? UINT64_MAX : of(static_cast<Count>(found - count_names.begin()));
}

using Free = void (*)(void*);

// Null for a block that dlsym() itself frees.
Free allocators_free() {
    static constinit std::atomic<Free> found = nullptr;
    static constinit thread_local bool looking [[gnu::tls_model("initial-exec")]] = false;
    if (!found.load(std::memory_order_relaxed) && !std::exchange(looking, true))
        found = reinterpret_cast<Free>(::dlsym(RTLD_NEXT, "free"));
    return found.load(std::memory_order_relaxed);
}

// Later, dlsym() would clear an error that the program has yet to read.
[[maybe_unused]] const Free found_early = allocators_free();

}  // namespace
}  // namespace efasim

#pragma GCC visibility push(default)
extern "C" {

std::uint64_t efasim_count(const char* name) {
    std::uint64_t count = 0;
    efasim::EmulatedNic::instance().inspect([&] { count = efasim::count_named(name); });
    return count;
}

void efasim_mark_buffer(const void* start, std::size_t size) {
    efasim::EmulatedNic::instance().inspect([&] {
        efasim::Copies::of_process().mark({static_cast<const std::byte*>(start), size});
    });
}

void free(void* block) noexcept {
    if (const efasim::Free next = efasim::allocators_free()) next(efasim::quarantine(block));
}
}
#pragma GCC visibility pop
