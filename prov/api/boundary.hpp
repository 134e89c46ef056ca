// The border with C. Every call from libfabric enters through a guard, so no exception unwinds into it.
#pragma once

#include <rdma/fabric.h>

#include <type_traits>

#include "base/cancellation.hpp"
#include "base/error.hpp"

namespace srd::api {

// Logs the exception that is being handled, and gives its negative FI_E* code.
[[gnu::noinline]] int current_exception_to_errno() noexcept;

// For a call that is refused: sends what FI_MORE has held back on the endpoint.
void flush_after_refusal(fid_ep* endpoint) noexcept;

// From a call's quick form, which has done nothing.
inline constexpr ssize_t declined = 1;

template <class First, class... Rest>
void flush_if_transfer(First first, Rest...) {
    if constexpr (std::is_same_v<First, fid_ep*>) flush_after_refusal(first);
}

template <auto function>
struct Guarded;

template <class Result, class... Arguments, Result (*function)(Arguments...)>
struct Guarded<function> {
    static Result call_quickly(Arguments... arguments) noexcept {
        try {
            return function(arguments...);
        } catch (...) {
            [[maybe_unused]] const int code = current_exception_to_errno();
            if constexpr (std::is_same_v<Result, ssize_t>) flush_if_transfer(arguments...);
            if constexpr (std::is_signed_v<Result>)
                return code;
            else
                return Result();
        }
    }
    [[gnu::flatten]] static Result call_flat(Arguments... arguments) noexcept {
        return call_quickly(arguments...);
    }
    [[gnu::noinline]] static Result call_apart(Arguments... arguments) noexcept {
        return call_quickly(arguments...);
    }
    template <auto otherwise>
    [[gnu::flatten]] static Result call_or(Arguments... arguments) noexcept {
        const Result result = call_quickly(arguments...);
        if (result != declined) [[likely]]
            return result;
        return Guarded<otherwise>::call_apart(arguments...);
    }
    static Result call(Arguments... arguments) noexcept {
        const Uncancellable uncancellable;
        return call_quickly(arguments...);
    }
    // The unwinding of a cancelled thread is no std::exception, and must pass.
    static Result call_blocking(Arguments... arguments) try {
        pthread_testcancel();
        return function(arguments...);
    } catch (const std::exception&) {
        return current_exception_to_errno();
    }
};

template <auto function>
inline constexpr auto guarded = &Guarded<function>::call;

// For the calls that wait, which are cancellation points.
template <auto function>
inline constexpr auto guarded_blocking = &Guarded<function>::call_blocking;

// For the calls on the way of a message. See base/cancellation.hpp.
template <auto function>
inline constexpr auto guarded_quick = &Guarded<function>::call_quickly;

// The same for those that small transfers take: all that the compiler can see is inlined.
template <auto function>
inline constexpr auto guarded_flat = &Guarded<function>::call_flat;

// The same for one that has a quick form, to try first.
template <auto quick, auto full>
inline constexpr auto guarded_both = &Guarded<quick>::template call_or<full>;

// Fills any slot of an operations table that we have nothing for.
inline constexpr struct Unsupported {
    template <class Result, class... Arguments>
    using Function = Result (*)(Arguments...);

    template <class Result, class... Arguments>
    static Result refuse_call(Arguments...) {
        refuse(FI_ENOSYS, "srd does not have this operation");
    }

    template <class Result, class... Arguments>
    constexpr operator Function<Result, Arguments...>() const {
        return guarded<refuse_call<Result, Arguments...>>;
    }
} unsupported;

template <class T>
T& required(T* argument, const char* name) {
    if (!argument) [[unlikely]]
        refuse(FI_EINVAL, name, " is null");
    return *argument;
}

inline void allow_only(std::uint64_t flags, std::uint64_t allowed) {
    if (flags & ~allowed) [[unlikely]]
        refuse(FI_EBADFLAGS, "flags 0x", std::hex, flags & ~allowed, " are not supported here");
}

}  // namespace srd::api
