// Puts our code around a function that a library calls through a table.
//
// A doorbell is a plain store, which wakes nobody, and a program that spins leaves no core for a thread that
// would watch it. So the device runs on the program's threads, whenever those post or poll.
#pragma once

#include <array>
#include <atomic>
#include <utility>

namespace efasim {

// Around::call(original, arguments...) takes the function's place.
template <class Around, class Function>
class Detour;

template <class Around, class Result, class... Arguments>
class Detour<Around, Result (*)(Arguments...)> {
    using Function = Result (*)(Arguments...);
    // A library may have several functions for one entry, and each needs a stand-in that knows it.
    static constexpr std::size_t variants = 16;

public:
    static void install(Function& entry) {
        static constexpr auto stand_ins = make_stand_ins(std::make_index_sequence<variants>());
        const Function original = std::atomic_ref(entry).load();
        for (std::size_t index = 0; original && index < variants && stand_ins[index] != original; ++index) {
            Function known = nullptr;
            if (originals_[index].compare_exchange_strong(known, original) || known == original)
                return std::atomic_ref(entry).store(stand_ins[index]);
        }
    }

private:
    template <std::size_t index>
    static Result stand_in(Arguments... arguments) {
        return Around::call(originals_[index].load(std::memory_order_relaxed), arguments...);
    }
    template <std::size_t... indices>
    static constexpr std::array<Function, variants> make_stand_ins(std::index_sequence<indices...> /*all*/) {
        return {stand_in<indices>...};
    }

    static inline constinit std::array<std::atomic<Function>, variants> originals_{};
};

template <class Around, class... Functions>
void detour(Functions&... entries) {
    (Detour<Around, Functions>::install(entries), ...);
}

}  // namespace efasim
