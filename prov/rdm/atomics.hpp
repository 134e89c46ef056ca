// The arithmetic of atomic operations, as the target does it.
#pragma once

#include <rdma/fi_domain.h>

#include <array>

#include "device/status.hpp"
#include "memory/buffers.hpp"

namespace srd::rdm {

enum class AtomicForm { base, fetch, compare };

struct AtomicType {
    std::uint16_t size = 0;
    std::uint16_t alignment = 0;
    std::uint32_t ops = 0;  // a bit for each fi_op that is meaningful
};
// By fi_datatype.
using AtomicTypes = std::array<AtomicType, FI_UINT128 + 1>;
extern const AtomicTypes atomic_types;

// An fi_datatype and an fi_op, which may hold any number that a program or a peer gave.
struct Atomic {
    unsigned datatype = 0;
    unsigned op = 0;

    // Whether the pair is meaningful in a call of this form. The rest may be called only if so.
    bool valid(AtomicForm form) const {
        return compares() == (form == AtomicForm::compare) && (modifies() || form == AtomicForm::fetch) &&
               datatype < atomic_types.size() && op <= FI_MSWAP && (atomic_types[datatype].ops >> op & 1);
    }

    bool compares() const { return op >= FI_CSWAP && op <= FI_MSWAP; }
    bool modifies() const { return op != FI_ATOMIC_READ; }
    std::size_t element_size() const { return atomic_types[datatype].size; }
    std::size_t alignment() const { return atomic_types[datatype].alignment; }

    // Updates each element of `targets` atomically. `inputs` holds the operands and then the compare values,
    // as far as the operation uses them. The log says why it fails. Status::receiver_not_ready says that
    // nothing was done, since another process holds the lock.
    [[nodiscard]] Status apply(const Buffers& targets, Bytes inputs, MutableBytes old_values) const;

    // Whether these are whole elements that one instruction each can update. That takes no lock, and cannot
    // fail.
    bool is_in_words(Bytes elements) const {
        return datatype <= FI_DOUBLE &&
               ((reinterpret_cast<std::uintptr_t>(elements.data()) | elements.size()) &
                (element_size() - 1)) == 0;
    }
    // For those, in host memory. An array that the operation does not use is empty.
    [[gnu::always_inline]] void apply_in_words(MutableBytes elements, Bytes operands, Bytes compare_values,
                                               MutableBytes old_values) const {
        using Word = std::uint64_t;
        const bool adds_one_word = op == FI_SUM && (datatype == FI_INT64 || datatype == FI_UINT64) &&
                                   elements.size() == sizeof(Word);
        if (!adds_one_word)
            return apply_to_each_word(*this, elements, operands.data(), compare_values.data(),
                                      old_values.data());
        Word word = 0;
        std::memcpy(&word, operands.data(), sizeof word);
        word = std::atomic_ref(*reinterpret_cast<Word*>(elements.data())).fetch_add(word);
        if (!old_values.empty()) put(old_values, word);
    }

private:
    static void apply_to_each_word(Atomic atomic, MutableBytes elements, const std::byte* operands,
                                   const std::byte* compare_values, std::byte* old_values) noexcept;
};

}  // namespace srd::rdm
