// pthread_cancel() unwinds a thread at a cancellation point, such as close() or a sleep. In the midst of our
// work that would end the process or leave an object half changed, so only Waiter::sleep() is one.
//
// Most calls hold cancellation off as they enter. Those on the way of a message cannot afford to, so whatever
// reaches a cancellation point, or another library that may, holds it off itself. .ci/layers checks that.
#pragma once

#include <pthread.h>

#include <thread>
#include <type_traits>

#include "base/clock.hpp"

namespace srd {

// A request to cancel this thread stays pending within this scope.
class Uncancellable {
public:
    Uncancellable() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
    Uncancellable(const Uncancellable&) = delete;
    Uncancellable& operator=(const Uncancellable&) = delete;
    ~Uncancellable() { pthread_setcancelstate(before_, &before_); }

private:
    int before_ = PTHREAD_CANCEL_ENABLE;
};

template <class Result, class... Parameters>
[[gnu::noinline]] Result uncancelled(Result (*call)(Parameters...),
                                     std::type_identity_t<Parameters>... arguments) noexcept {
    const Uncancellable uncancellable;
    return call(arguments...);
}

inline void pause_for(Duration duration) {
    const Uncancellable uncancellable;
    std::this_thread::sleep_for(duration);
}

}  // namespace srd
