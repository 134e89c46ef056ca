#include "memory/lease.hpp"

#include "base/log.hpp"

namespace srd {
namespace {

// With no memory even for that, doing it under the lock is the lesser harm.
void defer_or_run(Deferred& deferred, const auto& job) noexcept try {
    deferred.add(job);
} catch (const std::bad_alloc&) {
    job();
}

}  // namespace

std::optional<Slice> Lease::acquire(Deferred& deferred, Registrar& registrar, MutableBytes memory,
                                    Rights rights) try {
    if (state_ && state_->memory.data() == memory.data() && state_->memory.size() == memory.size() &&
        state_->rights == rights) {
        if (state_->busy.load(std::memory_order_acquire)) return std::nullopt;
        return state_->owner.registration ? Slice{memory.data(), memory.size(), &state_->owner} : Slice{};
    }
    release(deferred);
    state_.reset(new State{registrar, memory, rights});
    defer_or_run(deferred, [state = state_] {
        try {
            if (state->wanted)
                state->owner.registration = state->registrar.register_memory(state->memory, state->rights);
            // The program has the memory back, and may have moved its pages under the registration.
            if (!state->wanted && state->owner.registration)
                state->registrar.retire(*state->owner.registration);
        } catch (const std::exception& error) {
            log::warn("sending instead of RDMA, since ", error.what());
        }
        state->busy.store(false, std::memory_order_release);
    });
    return std::nullopt;
} catch (const std::bad_alloc&) {
    return Slice{};
}

void Lease::release(Deferred& deferred) noexcept {
    if (!state_) return;
    state_->wanted = false;  // its job may not have run, and the memory is about to go back
    defer_or_run(deferred, [state = std::move(state_)] {});
}

bool Lease::retire(Deferred& deferred) noexcept {
    if (!state_) return true;
    if (state_->busy.load(std::memory_order_acquire)) return false;
    if (!state_->owner.registration) return true;
    state_->busy.store(true, std::memory_order_relaxed);
    defer_or_run(deferred, [state = state_] {
        state->registrar.retire(*state->owner.registration);
        state->owner.registration.reset();
        state->busy.store(false, std::memory_order_release);
    });
    return false;
}

}  // namespace srd
