#include "rdm/atomics.hpp"

#include <cfloat>
#include <complex>
#include <mutex>
#include <optional>

#include "base/log.hpp"
#include "base/per_process.hpp"
#include "memory/host_lock.hpp"
#include "memory/mapping_check.hpp"
#include "memory/page_map.hpp"
#include "memory/regions.hpp"
#include "memory/words.hpp"
#include "rdm/wire.hpp"

namespace srd::rdm {
namespace {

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
T element_at(const std::byte* array, std::size_t offset) {
    T value{};
    if (array) std::memcpy(static_cast<void*>(&value), array + offset, sizeof value);
    return value;
}

// Leaves out the padding of a long double, which would carry our stack to the target or the peer.
template <class T>
void store_value(void* to, T value) {
    if constexpr (is_ordered<T>) {
        std::memcpy(to, &value, std::is_same_v<T, long double> && LDBL_MANT_DIG == 64 ? 10 : sizeof value);
    } else {
        store_value(to, value.real());
        store_value(static_cast<std::byte*>(to) + sizeof value / 2, value.imag());
    }
}

// What is to be done to one element.
template <class T>
struct Change {
    // `words` hold the element from byte `offset`. Gives them as they should become, if it is to be stored.
    template <class Words>
    std::optional<Words> of(Words words, std::size_t offset) {
        std::byte* const element = reinterpret_cast<std::byte*>(&words) + offset;
        std::memcpy(static_cast<void*>(&old), element, sizeof old);
        const std::optional<T> next = compute(atomic.op, old, operand, compare);
        if (!next) return std::nullopt;
        store_value(element, *next);
        return words;
    }

    Atomic atomic;
    T operand;
    T compare;
    T old{};
};

// For an element within one aligned word. The CPU does it, so it agrees with every other atomic.
template <class Word, class T>
void update_in_word(std::byte* element, std::size_t offset, Change<T>& change) {
    Word& word = *reinterpret_cast<Word*>(element - offset);
    if constexpr (is_integer<T> && sizeof(T) < sizeof(Uint128)) {
        if (change.atomic.op == FI_SUM) {
            change.old = static_cast<T>(std::atomic_ref(word).fetch_add(static_cast<Word>(change.operand)));
            return;
        }
    }
    for (Word seen = load_word(word, change.atomic.modifies());;) {
        const std::optional<Word> next = change.of(seen, offset);
        if (!next || swap_word(word, seen, *next)) return;
    }
}

// For a complex number that no word holds, under a lock. Atomics on one of its parts take none, so each part
// is swapped in, and the change is worked out again if they have come between.
template <class T>
void update_in_parts(std::byte* element, Change<T>& change) {
    using Word = WordOf<sizeof(T) / 2>;
    Word* const parts = reinterpret_cast<Word*>(element);
    const auto load = [&](int part) { return load_word(parts[part], change.atomic.modifies()); };
    for (;;) {
        std::array seen{load(0), load(1)};
        auto next = change.of(seen, 0);
        if (!next && load(0) == seen[0]) return;
        if (!next || !swap_word(parts[0], seen[0], (*next)[0])) continue;

        Word stored = (*next)[0];
        while ((*next)[0] == stored) {
            if (swap_word(parts[1], seen[1], (*next)[1])) return;
            next = change.of(seen, 0).value_or(seen);
        }
        if (!swap_word(parts[0], stored, seen[0]))
            refuse(FI_EIO, "narrower atomics changed both parts of a complex number; align it to 16 bytes");
    }
}

constexpr std::size_t widest_word = sizeof(Uint128);

std::size_t place_in_word(const std::byte* element) {
    return reinterpret_cast<std::uintptr_t>(element) % widest_word;
}

template <class T>
void update_element(std::byte* element, Change<T>& change) {
    if constexpr (sizeof(T) == alignof(T)) {  // NOLINT(misc-redundant-expression)
        update_in_word<WordOf<sizeof(T)>>(element, 0, change);
    } else if constexpr (sizeof(T) > widest_word) {
        update_in_parts(element, change);
    } else {
        const std::size_t place = place_in_word(element);
        if (place % sizeof(T) == 0) return update_in_word<WordOf<sizeof(T)>>(element, 0, change);
        if (place + sizeof(T) <= widest_word) return update_in_word<Uint128>(element, place, change);
        update_in_parts(element, change);
    }
}

// Goes through a request's elements, one run of them after another.
class Updater {
public:
    // An array that is not wanted is null.
    Updater(Atomic atomic, const std::byte* operands, const std::byte* compare_values, std::byte* old_values)
        : atomic_(atomic), operands_(operands), compare_values_(compare_values), old_values_(old_values) {}

    template <class T>
    void update(MutableBytes elements) {
        for (std::size_t at = 0; at < elements.size(); at += sizeof(T), offset_ += sizeof(T)) {
            Change<T> change{atomic_, element_at<T>(operands_, offset_),
                             element_at<T>(compare_values_, offset_)};
            update_element(elements.data() + at, change);
            if (old_values_) store_value(std::memset(old_values_ + offset_, 0, sizeof(T)), change.old);
        }
    }

    bool must_exclude_processes(MutableBytes on_host) const {
        return any_in_parts(on_host) && may_be_shared(on_host);
    }

    void update_on_host(MutableBytes elements) {
        if (!any_in_parts(elements)) return update_any(elements);
        const std::lock_guard lock(per_process<ProcessLocks>().host);
        update_any(elements);
    }

    // Atomic among peers, though not with the accelerator's own kernels.
    bool update_by_copies(const Slice& elements, const HostLock& held) {
        std::unique_lock lock(per_process<ProcessLocks>().accelerators, std::defer_lock);
        if (held.stands_for_nothing()) lock.lock();
        alignas(widest_word) std::array<std::byte, wire::max_atomic_size> storage;
        const MutableBytes copy(storage.data(), elements.size);
        if (!elements.read(copy)) return false;
        update_any(copy);
        if (!atomic_.modifies()) return true;
        // A network device's write may still be on the bus, where only that device's read cannot pass it.
        return elements.write(copy) && (elements.engine() == elements.accelerator() || elements.read(copy));
    }

private:
    // The same memory may be registered in several domains.
    struct ProcessLocks {
        std::mutex host;
        std::mutex accelerators;
    };

    void update_any(MutableBytes elements) {
        with_type(atomic_.datatype, [&]<class T>(T) { update<T>(elements); });
    }

    bool any_in_parts(Bytes elements) const {
        const std::size_t size = atomic_.element_size();
        for (std::size_t at = 0; at < elements.size(); at += size) {
            if (place_in_word(&elements[at]) + size > widest_word) return true;
        }
        return false;
    }

    // Private memory then waits for no other process.
    static bool may_be_shared(MutableBytes elements) try {
        const PageMap map;
        const auto is_private = [&](std::byte& byte) {
            std::ignore = std::atomic_ref(byte).load();  // so that the page is present
            return map.is_private(&byte);
        };
        return !is_private(elements.front()) || !is_private(elements.back());
    } catch (const Error&) {
        return true;
    }

    Atomic atomic_;
    const std::byte* operands_;
    const std::byte* compare_values_;
    std::byte* old_values_;
    std::size_t offset_ = 0;
};

// Atomics that come by a host region take no lock, so those on such memory must be the CPU's too.
bool is_also_host_memory(MutableBytes elements) {
    return pages_allow(elements, Touch::write) && RegionTable::any_has_host_memory(elements);
}

}  // namespace

Status Atomic::apply(const Buffers& targets, Bytes inputs, MutableBytes old_values) const try {
    Updater updater(*this, modifies() ? inputs.data() : nullptr,
                    compares() ? inputs.data() + targets.size() : nullptr, old_values.data());
    InlineVector<bool, Buffers::max_parts> copied;
    InlineVector<Slice, Buffers::max_parts> shared;
    for (const Slice& part : targets.parts()) {
        const bool by_copies = part.size > 0 && targets.holder_of(part) && !is_also_host_memory(part.bytes());
        copied.push_back(by_copies);
        // Any process may share an accelerator's memory.
        if (by_copies || updater.must_exclude_processes(part.bytes())) shared.push_back(part);
    }
    const HostLock other_processes({shared.begin(), shared.end()});
    if (!other_processes) return Status::receiver_not_ready;
    for (std::size_t index = 0; index < copied.size(); ++index) {
        const Slice& part = targets.parts()[index];
        if (!copied[index])
            updater.update_on_host(part.bytes());
        else if (!updater.update_by_copies(part, other_processes))
            return Status::remote_access;
    }
    return Status::ok;
} catch (const std::exception& error) {
    log::warn("a peer's atomic is refused, since ", error.what());
    return Status::atomic_blocked;
}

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

void Atomic::apply_to_each_word(Atomic atomic, MutableBytes elements, const std::byte* operands,
                                const std::byte* compare_values, std::byte* old_values) noexcept {
    Updater updater(atomic, atomic.modifies() ? operands : nullptr,
                    atomic.compares() ? compare_values : nullptr, old_values);
    with_type(atomic.datatype, [&]<class T>(T) {
        if constexpr (is_ordered<T> && sizeof(T) < widest_word) updater.update<T>(elements);
    });
}

}  // namespace srd::rdm
