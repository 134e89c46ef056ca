// A registration for the length of one transfer, which is made and ended outside the worker's lock.
#pragma once

#include <atomic>
#include <optional>

#include "base/deferred.hpp"
#include "memory/slice.hpp"

namespace srd {

class Lease {
public:
    // Nothing until a deferred job has run, so ask again. Then `memory` with its registration, or an empty
    // slice if the registrar refuses. Asking for something else releases what it had.
    std::optional<Slice> acquire(Deferred& deferred, Registrar& registrar, MutableBytes memory,
                                 Rights rights);

    // The registration may live on in a cache.
    void release(Deferred& deferred) noexcept;
    // For one whose key a peer may still use. False until it has really ended, so ask again.
    [[nodiscard]] bool retire(Deferred& deferred) noexcept;

    explicit operator bool() const { return bool(state_); }

private:
    struct State {
        Registrar& registrar;
        MutableBytes memory;
        Rights rights;
        MemoryOwner owner;
        std::atomic<bool> busy = true;  // a job has it
        std::atomic<bool> wanted = true;
    };

    std::shared_ptr<State> state_;
};

}  // namespace srd
