#include "rdm/atomics.hpp"

#include <atomic>
#include <complex>
#include <mutex>
#include <optional>
#include <tuple>

#include "rdm/wire.hpp"

namespace srd::rdm {
namespace {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

template <class T>
constexpr bool is_integer = std::is_integral_v<T> || std::is_same_v<T, Int128> || std::is_same_v<T, Uint128>;
template <class T>
constexpr bool is_ordered = is_integer<T> || std::is_floating_point_v<T>;

// Calls `visit` with a value of the datatype's C++ type, or gives a default result for an unknown one.
template <class Visit>
constexpr auto with_type(unsigned datatype, Visit visit) -> decltype(visit(0)) {
    switch (datatype) {
    case FI_INT8: return visit(std::int8_t{});
    case FI_UINT8: return visit(std::uint8_t{});
    case FI_INT16: return visit(std::int16_t{});
    case FI_UINT16: return visit(std::uint16_t{});
    case FI_INT32: return visit(std::int32_t{});
    case FI_UINT32: return visit(std::uint32_t{});
    case FI_INT64: return visit(std::int64_t{});
    case FI_UINT64: return visit(std::uint64_t{});
    case FI_INT128: return visit(Int128{});
    case FI_UINT128: return visit(Uint128{});
    case FI_FLOAT: return visit(0.0F);
    case FI_DOUBLE: return visit(0.0);
    case FI_LONG_DOUBLE: return visit(0.0L);
    case FI_FLOAT_COMPLEX: return visit(std::complex<float>{});
    case FI_DOUBLE_COMPLEX: return visit(std::complex<double>{});
    case FI_LONG_DOUBLE_COMPLEX: return visit(std::complex<long double>{});
    default: return decltype(visit(0))();
    }
}

template <class T>
constexpr bool meaningful(unsigned op) {
    switch (op) {
    case FI_BOR:
    case FI_BAND:
    case FI_BXOR:
    case FI_MSWAP: return is_integer<T>;
    case FI_MIN:
    case FI_MAX:
    case FI_CSWAP_LE:
    case FI_CSWAP_LT:
    case FI_CSWAP_GE:
    case FI_CSWAP_GT: return is_ordered<T>;
    default: return true;
    }
}

// The element's new value, or nothing if it stays as it is.
template <class T>
std::optional<T> compute(unsigned op, T old, T operand, T compare) {
    const auto operand_if = [&](bool condition) { return condition ? std::optional(operand) : std::nullopt; };
    const auto truth = [](bool condition) { return condition ? T(1) : T(0); };
    if constexpr (is_integer<T>) {
        using Wrapping = std::conditional_t<(sizeof(T) > 8), Uint128, std::uint64_t>;
        switch (op) {
        case FI_SUM: return static_cast<T>(static_cast<Wrapping>(old) + static_cast<Wrapping>(operand));
        case FI_PROD: return static_cast<T>(static_cast<Wrapping>(old) * static_cast<Wrapping>(operand));
        case FI_BOR: return static_cast<T>(old | operand);
        case FI_BAND: return static_cast<T>(old & operand);
        case FI_BXOR: return static_cast<T>(old ^ operand);
        case FI_MSWAP: return static_cast<T>((operand & compare) | (old & ~compare));
        default: break;
        }
    } else {
        if (op == FI_SUM) return old + operand;
        if (op == FI_PROD) return old * operand;
    }
    if constexpr (is_ordered<T>) {
        switch (op) {
        case FI_MIN: return operand_if(operand < old);
        case FI_MAX: return operand_if(operand > old);
        case FI_CSWAP_LE: return operand_if(compare <= old);
        case FI_CSWAP_LT: return operand_if(compare < old);
        case FI_CSWAP_GE: return operand_if(compare >= old);
        case FI_CSWAP_GT: return operand_if(compare > old);
        default: break;
        }
    }
    switch (op) {
    case FI_LOR: return truth(old != T(0) || operand != T(0));
    case FI_LAND: return truth(old != T(0) && operand != T(0));
    case FI_LXOR: return truth((old != T(0)) != (operand != T(0)));
    case FI_ATOMIC_WRITE: return operand;
    case FI_CSWAP: return operand_if(compare == old);
    case FI_CSWAP_NE: return operand_if(compare != old);
    default: return std::nullopt;
    }
}

template <class T>
T element_at(Bytes array, std::size_t offset) {
    T value{};
    if (!array.empty()) std::memcpy(static_cast<void*>(&value), array.data() + offset, sizeof value);
    return value;
}

// One for the process: the same memory may be registered in several domains.
std::mutex wide_elements_lock;
std::mutex accelerator_lock;

// Gives the old value. The CPU's own atomics are used where it has them, so that the target's agree with
// ours.
template <class T>
T update(std::byte* element, unsigned op, T operand, T compare) {
    if constexpr (sizeof(T) <= sizeof(std::uint64_t)) {
        using Word =
            std::tuple_element_t<std::countr_zero(sizeof(T)),
                                 std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>>;
        if (reinterpret_cast<std::uintptr_t>(element) % sizeof(T) == 0) {
            const std::atomic_ref word(*reinterpret_cast<Word*>(element));
            for (Word seen = word.load();;) {
                const std::optional<T> next = compute(op, std::bit_cast<T>(seen), operand, compare);
                if (!next || word.compare_exchange_weak(seen, std::bit_cast<Word>(*next)))
                    return std::bit_cast<T>(seen);
            }
        }
    }
    const std::lock_guard lock(wide_elements_lock);
    T& value = *reinterpret_cast<T*>(element);
    const T old = value;
    if (const std::optional<T> next = compute(op, old, operand, compare)) value = *next;
    return old;
}

}  // namespace

constinit const AtomicTypes atomic_types = [] {
    AtomicTypes types;
    for (unsigned datatype = 0; datatype < types.size(); ++datatype) {
        types[datatype] = with_type(datatype, []<class T>(T) {
            AtomicType type{sizeof(T), alignof(T)};
            for (unsigned op = 0; op <= FI_MSWAP; ++op) type.ops |= unsigned{meaningful<T>(op)} << op;
            return type;
        });
    }
    return types;
}();

bool Atomic::apply(const Buffers& targets, Bytes inputs, MutableBytes old_values) const {
    const Bytes operands = modifies() ? inputs.first(targets.size()) : Bytes();
    const Bytes compare_values = compares() ? inputs.subspan(targets.size()) : Bytes();
    std::size_t offset = 0;
    const auto update_all = [&](MutableBytes elements) {
        with_type(datatype, [&]<class T>(T) {
            for (std::size_t at = 0; at < elements.size(); at += sizeof(T), offset += sizeof(T)) {
                // Zeroed first: a long double has padding, and these bytes go to the peer.
                T* const old = static_cast<T*>(std::memset(old_values.data() + offset, 0, sizeof(T)));
                *old = update(elements.data() + at, op, element_at<T>(operands, offset),
                              element_at<T>(compare_values, offset));
            }
        });
    };
    for (const Slice& part : targets.parts()) {
        Accelerator* const holder = targets.holder_of(part);
        if (!holder || part.size == 0) {
            update_all({part.start, part.size});
            continue;
        }
        // Atomic among peers, though not with the accelerator's own kernels.
        const std::lock_guard lock(accelerator_lock);
        alignas(std::max_align_t) std::array<std::byte, wire::max_atomic_size> storage;
        const MutableBytes copy(storage.data(), part.size);
        if (!holder->copy_out(copy, part.start)) return false;
        update_all(copy);
        if (modifies() && !holder->copy_in(part.start, copy)) return false;
    }
    return true;
}

}  // namespace srd::rdm
