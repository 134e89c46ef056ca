// Atomics: what they compute, their call forms, their limits, and that they are atomic.
#include <atomic>
#include <complex>
#include <numeric>

#include "harness/harness.hpp"

namespace {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

enum class Family { base, fetch, compare };

// Each kind of number allows the operations of the one before it, and more.
enum class Arithmetic { complex, real, integer };

template <class T>
constexpr Arithmetic kind_of = std::is_class_v<T>            ? Arithmetic::complex
                               : std::is_floating_point_v<T> ? Arithmetic::real
                                                             : Arithmetic::integer;

bool meaningful(Family family, Arithmetic kind, fi_op op) {
    if ((op >= FI_CSWAP) != (family == Family::compare)) return false;
    switch (op) {
    case FI_ATOMIC_READ: return family == Family::fetch;
    case FI_BOR:
    case FI_BAND:
    case FI_BXOR:
    case FI_MSWAP: return kind == Arithmetic::integer;
    case FI_MIN:
    case FI_MAX:
    case FI_CSWAP_LE:
    case FI_CSWAP_LT:
    case FI_CSWAP_GE:
    case FI_CSWAP_GT: return kind != Arithmetic::complex;
    default: return true;
    }
}

// The value that an operation leaves at its target.
template <class T>
T model(fi_op op, T target, T operand, T compare) {
    const bool left = target != T(0), right = operand != T(0);
    if constexpr (kind_of<T> == Arithmetic::integer) {
        if (op == FI_BOR) return T(target | operand);
        if (op == FI_BAND) return T(target & operand);
        if (op == FI_BXOR) return T(target ^ operand);
        if (op == FI_MSWAP) return T((operand & compare) | (target & ~compare));
        // Integers wrap, which only unsigned arithmetic promises.
        if (op == FI_SUM) return T(Uint128(target) + Uint128(operand));
        if (op == FI_PROD) return T(Uint128(target) * Uint128(operand));
    } else {
        if (op == FI_SUM) return target + operand;
        if (op == FI_PROD) return target * operand;
    }
    if constexpr (kind_of<T> != Arithmetic::complex) {
        if (op == FI_MIN) return std::min(target, operand);
        if (op == FI_MAX) return std::max(target, operand);
        if (op == FI_CSWAP_LE) return compare <= target ? operand : target;
        if (op == FI_CSWAP_LT) return compare < target ? operand : target;
        if (op == FI_CSWAP_GE) return compare >= target ? operand : target;
        if (op == FI_CSWAP_GT) return compare > target ? operand : target;
    }
    if (op == FI_LOR) return T(left || right);
    if (op == FI_LAND) return T(left && right);
    if (op == FI_LXOR) return T(left != right);
    if (op == FI_CSWAP) return compare == target ? operand : target;
    if (op == FI_CSWAP_NE) return compare != target ? operand : target;
    return op == FI_ATOMIC_WRITE ? operand : target;
}

// Zero, both signs, and for integers the top byte in use. Floating-point results stay exact.
template <class T>
std::array<T, 4> samples() {
    if constexpr (kind_of<T> == Arithmetic::complex) {
        return {T(0, 0), T(2, -3), T(2, 5), T(0, 1)};
    } else if constexpr (kind_of<T> == Arithmetic::real) {
        return {T(0), T(-0.0), T(-2.5), T(6)};
    } else {
        return {T(0), T(6), T(-3), T((Uint128(0x53) << (8 * sizeof(T) - 8)) + 9)};
    }
}

int valid(Family family, Node& node, fi_datatype type, fi_op op, size_t& count) {
    if (family == Family::base) return fi_atomicvalid(node.ep, type, op, &count);
    if (family == Family::fetch) return fi_fetch_atomicvalid(node.ep, type, op, &count);
    return fi_compare_atomicvalid(node.ep, type, op, &count);
}

struct Call {
    Family family;
    fi_datatype type;
    fi_op op;
    size_t count;
    const void* operand;
    const void* compare;
    void* result;  // Also the context.

    ssize_t post(Node& node, Remote to) const {
        if (family == Family::base) {
            return fi_atomic(node.ep, operand, count, nullptr, to.peer, to.addr, to.key, type, op, result);
        }
        if (family == Family::fetch) {
            return fi_fetch_atomic(node.ep, op == FI_ATOMIC_READ ? nullptr : operand, count, nullptr, result,
                                   nullptr, to.peer, to.addr, to.key, type, op, result);
        }
        return fi_compare_atomic(node.ep, operand, count, nullptr, compare, nullptr, result, nullptr, to.peer,
                                 to.addr, to.key, type, op, result);
    }
};

// Checks the answers about one pairing, and returns how many elements a call may carry: 0 if it is refused.
size_t checked_limit(Node& node, Family family, fi_datatype type, fi_op op, Arithmetic kind, size_t size) {
    constexpr uint64_t query_flags[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
    const int wanted = meaningful(family, kind, op) ? 0 : -FI_EOPNOTSUPP;
    size_t limit = 0;
    fi_atomic_attr attr{};
    CHECK(valid(family, node, type, op, limit) == wanted);
    CHECK(fi_query_atomic(node.domain, type, op, &attr, query_flags[static_cast<int>(family)]) == wanted);
    if (wanted != 0) return 0;
    CHECK(limit > 0);
    CHECK(attr.count == limit);
    CHECK(attr.size == size);
    return limit;
}

// Every operation of every family, on every triple of samples.
template <class T>
void check_type(Pair& pair, fi_datatype type) {
    constexpr size_t count = 64;
    using Values = std::array<T, count>;
    Values before, operands, compares;
    for (size_t i = 0; i < count; ++i) {
        before[i] = samples<T>()[i % 4];
        operands[i] = samples<T>()[i / 4 % 4];
        compares[i] = samples<T>()[i / 16];
    }
    // The target has C's alignment and no more, which for a complex number is half its size.
    struct alignas(64) {
        char padding[alignof(T)];
        Values values;
    } target;
    const Region region(pair.b, &target.values, sizeof target.values);

    for (const Family family : {Family::base, Family::fetch, Family::compare}) {
        for (int number = FI_MIN; number <= FI_MSWAP; ++number) {
            const auto op = static_cast<fi_op>(number);
            CAPTURE(type, family, op);
            target.values = before;
            Values results{}, wanted = before;
            const size_t limit = checked_limit(pair.a, family, type, op, kind_of<T>, sizeof(T));
            if (limit == 0) {
                const Call call{family, type, op, 1, &operands, &compares, &results};
                CHECK(call.post(pair.a, region.at(pair.to_b)) == -FI_EOPNOTSUPP);
                continue;
            }
            for (size_t i = 0; i < count; i += limit) {
                const Call call{family,       type,         op,         std::min(limit, count - i),
                                &operands[i], &compares[i], &results[i]};
                POST(call.post(pair.a, region.at(pair.to_b) + i * sizeof(T)));
                pair.a.done(&results[i]);
            }
            for (size_t i = 0; i < count; ++i) wanted[i] = model(op, before[i], operands[i], compares[i]);
            // In brackets, as Catch cannot print 128-bit integers.
            CHECK((target.values == wanted));
            CHECK((results == (family == Family::base ? Values{} : before)));
        }
    }
}

// Has `node` add one to the word `count` times, many at once, and stores what each addition fetched.
void add_many(Node& node, Remote word, uint64_t* fetched, size_t count) {
    constexpr size_t window = 128;
    for (size_t i = 0; i < count + window; ++i) {
        if (i >= window && node.next().err) fail("a fetch-add failed");
        if (i < count) node.fetch_add(fetched[i], word);
    }
}

}  // namespace

TEST_CASE_METHOD(Pair, "every meaningful atomic is offered and right, and the rest are refused",
                 "[atomics]") {
    check_type<int8_t>(*this, FI_INT8);
    check_type<uint8_t>(*this, FI_UINT8);
    check_type<int16_t>(*this, FI_INT16);
    check_type<uint16_t>(*this, FI_UINT16);
    check_type<int32_t>(*this, FI_INT32);
    check_type<uint32_t>(*this, FI_UINT32);
    check_type<int64_t>(*this, FI_INT64);
    check_type<uint64_t>(*this, FI_UINT64);
    check_type<Int128>(*this, FI_INT128);
    check_type<Uint128>(*this, FI_UINT128);
    check_type<float>(*this, FI_FLOAT);
    check_type<double>(*this, FI_DOUBLE);
    check_type<long double>(*this, FI_LONG_DOUBLE);
    check_type<std::complex<float>>(*this, FI_FLOAT_COMPLEX);
    check_type<std::complex<double>>(*this, FI_DOUBLE_COMPLEX);
    check_type<std::complex<long double>>(*this, FI_LONG_DOUBLE_COMPLEX);
    CHECK(a.quiet());
}

TEST_CASE("every form of atomic call works", "[atomics]") {
    Pair pair({.mr_mode = GENERATE(0, +basic_mr_mode)});
    fid_ep* ep = pair.a.ep;
    using Words = std::array<uint32_t, 3>;
    const Words before{10, 20, 30}, sum{11, 22, 33}, swapped{1, 20, 3};
    Words target = before, operand{1, 2, 3}, compare{10, 0, 30}, result{};
    const Region region(pair.b, &target, sizeof target);
    const Remote to = region.at(pair.to_b);

    // Each list is cut in a different place.
    const fi_ioc operands[] = {{&operand[0], 1}, {&operand[1], 2}};
    const fi_ioc compares[] = {{&compare[0], 2}, {&compare[2], 1}};
    fi_ioc results[] = {{&result[0], 2}, {&result[2], 1}};
    const fi_rma_ioc targets{to.addr, 3, to.key};
    fi_msg_atomic message{operands, nullptr, 2, to.peer, &targets, 1, FI_UINT32, FI_SUM, &result};
    const auto check = [&](uint64_t direction, const Words& wanted) {
        CHECK(pair.a.done(&result).flags == (FI_ATOMIC | direction));
        CHECK(target == wanted);
        CHECK(result == (direction == FI_READ ? before : Words{}));
    };

    SECTION("fi_atomicv") {
        POST(fi_atomicv(ep, operands, nullptr, 2, to.peer, to.addr, to.key, FI_UINT32, FI_SUM, &result));
        check(FI_WRITE, sum);
    }
    SECTION("fi_atomicmsg") {
        POST(fi_atomicmsg(ep, &message, FI_DELIVERY_COMPLETE));
        check(FI_WRITE, sum);
    }
    SECTION("fi_atomicmsg with remote CQ data") {
        message.data = 42;
        POST(fi_atomicmsg(ep, &message, FI_REMOTE_CQ_DATA));
        const Completion entry = pair.b.done(nullptr);
        CHECK(entry.flags == (FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA));
        CHECK(entry.data == 42);
        check(FI_WRITE, sum);
    }
    SECTION("fi_inject_atomic") {
        POST(fi_inject_atomic(ep, &operand, 3, to.peer, to.addr, to.key, FI_UINT32, FI_SUM));
        operand = {};
        until([&] { return target == sum; });
        CHECK(pair.a.quiet());
    }
    SECTION("fi_fetch_atomicv") {
        POST(fi_fetch_atomicv(ep, operands, nullptr, 2, results, nullptr, 2, to.peer, to.addr, to.key,
                              FI_UINT32, FI_SUM, &result));
        check(FI_READ, sum);
    }
    SECTION("fi_fetch_atomicmsg") {
        POST(fi_fetch_atomicmsg(ep, &message, results, nullptr, 2, FI_INJECT_COMPLETE));
        check(FI_READ, sum);
    }
    SECTION("fi_compare_atomicv") {
        POST(fi_compare_atomicv(ep, operands, nullptr, 2, compares, nullptr, 2, results, nullptr, 2, to.peer,
                                to.addr, to.key, FI_UINT32, FI_CSWAP, &result));
        check(FI_READ, swapped);
    }
    SECTION("fi_compare_atomicmsg, injected") {
        message.op = FI_CSWAP;
        POST(fi_compare_atomicmsg(ep, &message, compares, nullptr, 2, results, nullptr, 2, FI_INJECT));
        operand = compare = {};
        check(FI_READ, swapped);
    }
}

TEST_CASE_METHOD(Pair, "an atomic may be as long as its limit and no longer", "[atomics][bad input]") {
    const auto [family, op] = GENERATE(table<Family, fi_op>(
        {{Family::base, FI_ATOMIC_WRITE}, {Family::fetch, FI_ATOMIC_WRITE}, {Family::compare, FI_CSWAP}}));
    size_t limit = 0;
    OK(valid(family, a, FI_UINT8, op, limit));
    Buffer target(limit + 1), operand = pattern(limit + 1), compare(limit + 1), result(limit + 1);
    const Region region(b, target);
    Call call{family, FI_UINT8, op, limit + 1, operand.data(), compare.data(), result.data()};
    CHECK(call.post(a, region.at(to_b)) == -FI_EMSGSIZE);
    CHECK(a.quiet());
    CHECK(target.untouched());

    call.count = limit;
    POST(call.post(a, region.at(to_b)));
    a.done(result.data());
    CHECK(target.slice(0, limit) == operand.slice(0, limit));
    CHECK(target.slice(limit, 1).untouched());
}

TEST_CASE("a misaligned atomic is refused and changes nothing", "[atomics][bad input]") {
    Pair pair({.mr_mode = GENERATE(0, +basic_mr_mode)});
    // With offsets for addresses, only the target can tell that the second of these is misaligned.
    const auto [region_skew, offset] = GENERATE(table<size_t, size_t>({{0, 4}, {1, 0}}));
    Buffer memory(64);
    const Region region(pair.b, &memory[region_skew], 32);
    uint64_t one = 1, fetched = 42;
    const Call call{Family::fetch, FI_UINT64, FI_SUM, 1, &one, nullptr, &fetched};
    const ssize_t posted = call.post(pair.a, region.at(pair.to_b) + offset);
    CHECK((posted == 0 ? pair.a.result(&fetched).err : -posted) == FI_EINVAL);
    CHECK(fetched == 42);
    CHECK(memory.untouched());
    CHECK(works(pair.a, pair.to_b, pair.b));
}

TEST_CASE_METHOD(Pair, "an atomic that runs past its region changes no element", "[atomics][bad input]") {
    Buffer memory(64), operand = pattern(64), result(64);
    const Region region(b, memory.data(), 56);
    POST((Call{Family::fetch, FI_UINT64, FI_SUM, 8, operand.data(), nullptr, result.data()}.post(
        a, region.at(to_b))));
    CHECK(a.result(result.data()) == access_refused);
    CHECK(memory.untouched());
    CHECK(result.untouched());
}

TEST_CASE_METHOD(Pair, "an unknown datatype or operation is refused", "[atomics][bad input]") {
    const auto [type, op] = GENERATE(table<fi_datatype, fi_op>(
        {{static_cast<fi_datatype>(99), FI_SUM}, {FI_VOID, FI_SUM}, {FI_UINT64, static_cast<fi_op>(99)}}));
    uint64_t word = 0;
    for (const Family family : {Family::base, Family::fetch, Family::compare}) {
        size_t limit = 0;
        CHECK(valid(family, a, type, op, limit) == -FI_EOPNOTSUPP);
        CHECK(Call{family, type, op, 1, &word, &word, &word}.post(a, {to_b, 0, 0}) == -FI_EOPNOTSUPP);
    }
    fi_atomic_attr attr{};
    CHECK(fi_query_atomic(a.domain, FI_UINT64, FI_SUM, &attr, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC) < 0);
    CHECK(a.quiet());
}

TEST_CASE("atomics to one peer apply in the order posted", "[atomics]") {
    Pair pair(
        {.order = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW});
    const fi_ep_attr& limits = *pair.a.info->ep_attr;
    CHECK(std::min({limits.max_order_raw_size, limits.max_order_war_size, limits.max_order_waw_size}) >= 8);

    constexpr size_t count = 500;
    uint64_t word = 0;
    const Region region(pair.b, &word, sizeof word);
    const Remote to = region.at(pair.to_b);
    std::vector<uint64_t> written(count), seen(count);
    std::iota(written.begin(), written.end(), 1);
    for (size_t i = 0; i < count; ++i) {
        POST(fi_inject_atomic(pair.a.ep, &written[i], 1, to.peer, to.addr, to.key, FI_UINT64,
                              FI_ATOMIC_WRITE));
        POST(
            (Call{Family::fetch, FI_UINT64, FI_ATOMIC_READ, 1, nullptr, nullptr, &seen[i]}.post(pair.a, to)));
    }
    for (uint64_t& value : seen) pair.a.done(&value);
    CHECK(seen == written);
}

TEST_CASE("four processes add to one word, and every value is fetched exactly once", "[atomics][long]") {
    constexpr size_t each = 100'000, processes = 4;
    const SharedMemory shared(processes * each * sizeof(uint64_t));
    auto* fetched = static_cast<uint64_t*>(shared.data());
    std::deque<Process> adders(processes);
    Node target;
    uint64_t word = 0;
    const Region region(target, &word, sizeof word);
    for (size_t i = 0; i < processes; ++i) {
        adders[i].learn(target);
        adders[i].start([mine = fetched + i * each, to = region.at(0)](Child& child) {
            add_many(child.node, {child.parent, to.addr, to.key}, mine, each);
            return child.node.stat("atomics");
        });
    }
    for (Process& adder : adders) CHECK(adder.finish(3min) == each);
    CHECK(word == processes * each);
    std::vector<uint8_t> times(processes * each);
    for (size_t i = 0; i < times.size(); ++i) ++times.at(fetched[i]);
    CHECK(static_cast<size_t>(std::count(times.begin(), times.end(), 1)) == times.size());
}

TEST_CASE("atomics agree across devices, domains and the target's own CPU", "[atomics]") {
    if (on_accelerator()) SKIP_BECAUSE("a CPU has no atomics on accelerator memory");
    constexpr size_t each = 5000;
    Process usual;
    std::optional<Setting> no_shm(std::in_place, "FI_SRD_SHM", "0");
    Process networked;
    no_shm.reset();

    // Each domain has its own thread apply the additions, while this one makes its own.
    Node first({.progress = FI_PROGRESS_AUTO, .polled = false}), second(first.options);
    alignas(8) uint64_t word = 0;
    const Region regions[] = {{first, &word, sizeof word}, {second, &word, sizeof word}};
    usual.learn(first);
    networked.learn(second);
    for (const auto& [adder, region] : {std::pair(&usual, &regions[0]), std::pair(&networked, &regions[1])}) {
        adder->start([to = region->at(0)](Child& child) {
            std::vector<uint64_t> fetched(each);
            add_many(child.node, {child.parent, to.addr, to.key}, fetched.data(), each);
        });
    }
    uint64_t own = 0;
    until([&] {
        for (int i = 0; i < 1000; ++i, ++own) std::atomic_ref(word).fetch_add(1);
        return usual.finished() && networked.finished();
    });
    usual.finish();
    networked.finish();
    CHECK(std::atomic_ref(word).load() == 2 * each + own);
}
