#include "faults.hpp"

#include <condition_variable>
#include <mutex>
#include <string>
#include <utility>

#include "cuda.hpp"

namespace {

struct Faults {
    std::mutex mutex;
    std::condition_variable released;
    std::uint64_t calls = 0;
    std::string refused;
    std::string to_hold;
    bool to_stall = false;
    bool holding = false;
};

// Never destroyed, since libfabric closes its providers after static destructors have begun.
Faults& faults = *new Faults;

}  // namespace

bool admit_call(const char* name) {
    std::unique_lock lock(faults.mutex);
    ++faults.calls;
    if (faults.to_hold == name) {
        faults.to_hold.clear();
        faults.holding = true;
        faults.released.wait(lock, [] { return !faults.holding; });
    }
    return faults.refused != name;
}

std::uint64_t calls_made() {
    const std::lock_guard lock(faults.mutex);
    return faults.calls;
}

bool take_stall() {
    const std::lock_guard lock(faults.mutex);
    faults.holding |= faults.to_stall;
    return std::exchange(faults.to_stall, false);
}

void wait_for_release() {
    std::unique_lock lock(faults.mutex);
    faults.released.wait(lock, [] { return !faults.holding; });
}

void cuda_substitute_refuse(const char* call) {
    const std::lock_guard lock(faults.mutex);
    faults.refused = call;
}

void cuda_substitute_hold(const char* call) {
    const std::lock_guard lock(faults.mutex);
    faults.to_hold = call;
}

void cuda_substitute_stall_copy() {
    const std::lock_guard lock(faults.mutex);
    faults.to_stall = true;
}

bool cuda_substitute_is_holding() {
    const std::lock_guard lock(faults.mutex);
    return faults.holding;
}

void cuda_substitute_release() {
    const std::lock_guard lock(faults.mutex);
    faults.to_hold.clear();
    faults.to_stall = faults.holding = false;
    faults.released.notify_all();
}
