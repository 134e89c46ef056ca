#include "harness/meter.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "harness/basics.hpp"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZER_OWNS_HEAP
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZER_OWNS_HEAP
#endif
#endif

namespace {

thread_local uint64_t allocations_of_thread = 0;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
#if defined(SANITIZER_OWNS_HEAP)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));
static bool watch_heap() {
    static const bool hooked = __sanitizer_install_malloc_and_free_hooks(
        [](const volatile void*, size_t) { ++allocations_of_thread; }, [](const volatile void*) {});
    return hooked;
}
#elif defined(__GLIBC__)
// operator new comes here too.
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

static void* counted_block(void* block) {
    ++allocations_of_thread;
    return block;
}
void* malloc(size_t size) noexcept { return counted_block(__libc_malloc(size)); }
void* calloc(size_t count, size_t size) noexcept { return counted_block(__libc_calloc(count, size)); }
void* realloc(void* block, size_t size) noexcept { return counted_block(__libc_realloc(block, size)); }
void* aligned_alloc(size_t unit, size_t size) noexcept { return counted_block(__libc_memalign(unit, size)); }
}
static bool watch_heap() { return true; }
#else
static bool watch_heap() { return false; }
#endif
// NOLINTEND(bugprone-reserved-identifier)
#undef SANITIZER_OWNS_HEAP

namespace behaviour {
namespace {

// From here on, each system call of this thread waits for an answer on the descriptor. -1 if that is refused.
int report_system_calls() {
    sock_filter report_all = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    const sock_fprog filter{1, &report_all};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return static_cast<int>(
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter));
}

// Until the thread has ended. It must take no lock, since the thread may hold any while it waits.
void let_system_calls_pass(int listener, std::atomic<uint64_t>& count) {
    for (pollfd watch{listener, POLLIN, 0}; !(watch.revents & POLLHUP); poll(&watch, 1, -1)) {
        seccomp_notif call{};
        if (!(watch.revents & POLLIN) || ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) continue;
        count.fetch_add(1, std::memory_order_relaxed);
        seccomp_notif_resp answer{.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    close(listener);
}

// Runs `body` on a thread whose system calls raise `count`. False if they cannot be watched.
bool run_watched(std::atomic<uint64_t>& count, const std::function<void()>& body) {
    constexpr int not_yet = -2;
    std::atomic<int> listener = not_yet;
    auto thread = std::async(std::launch::async, [&] {
        listener.store(report_system_calls(), std::memory_order_relaxed);
        if (listener.load(std::memory_order_relaxed) >= 0) body();
    });
    while (listener.load(std::memory_order_relaxed) == not_yet) std::this_thread::yield();
    const int descriptor = listener.load(std::memory_order_relaxed);
    if (descriptor >= 0) let_system_calls_pass(descriptor, count);
    thread.get();
    return descriptor >= 0;
}

}  // namespace

const char* why_costs_are_unknown() {
    if (!watch_heap()) return "allocations can be counted only in glibc or under a sanitizer";
    utsname kernel{};
    uname(&kernel);
    if (strverscmp(kernel.release, "5.9") < 0) return "counting system calls needs Linux 5.9";
    std::atomic<uint64_t> count = 0;
    return run_watched(count, [] {}) ? nullptr : "a seccomp listener, which counts system calls, is refused";
}

Cost least_cost(const std::function<void()>& round, int attempts) {
    std::atomic<uint64_t> calls = 0;
    Cost least{UINT64_MAX, UINT64_MAX};
    const bool watched =
        watch_heap() && run_watched(calls, [&] {
            for (; attempts > 0 && (least.allocations > 0 || least.system_calls > 0); --attempts) {
                const Cost before{allocations_of_thread, calls.load(std::memory_order_relaxed)};
                round();
                least = {std::min(least.allocations, allocations_of_thread - before.allocations),
                         std::min(least.system_calls,
                                  calls.load(std::memory_order_relaxed) - before.system_calls)};
            }
        });
    if (!watched) fail("costs cannot be counted here");
    return least;
}

}  // namespace behaviour
