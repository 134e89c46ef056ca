// The arithmetic of atomic operations, as the target does it.
#pragma once

#include <optional>

#include "memory/buffers.hpp"

namespace srd::rdm {

enum class AtomicForm { base, fetch, compare };

// An fi_datatype and an fi_op, which may hold any number that a program or a peer gave.
struct Atomic {
    unsigned datatype = 0;
    unsigned op = 0;

    // Whether the pair is meaningful in a call of this form. The rest may be called only if so.
    bool valid(AtomicForm form) const;

    bool compares() const;
    bool modifies() const;
    std::size_t element_size() const;
    std::size_t alignment() const;

    // Updates each element of `targets` atomically. `inputs` holds the operands and then the compare values,
    // as far as the operation uses them. `old_values` is aligned. False if an accelerator's copy fails.
    [[nodiscard]] bool apply(const Buffers& targets, Bytes inputs, MutableBytes old_values) const;
};

}  // namespace srd::rdm
