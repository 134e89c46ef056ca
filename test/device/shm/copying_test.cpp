// The ways to copy, and how a link chooses among them. The tests supply the times.
#include "device/shm/copier.hpp"
#include "device/shm/fetch_policy.hpp"
#include "support/catch.hpp"

namespace srd::shm {
namespace {

TEST_CASE("each kind of store copies exactly its bytes, however they lie in their lines", "[shm]") {
    const Stores stores = GENERATE(Stores::ordinary, Stores::string, Stores::non_temporal);
    std::vector<std::byte> source(8 * cache_line);
    for (std::size_t index = 0; index < source.size(); ++index) source[index] = std::byte(1 + index % 251);
    unsigned wrong = 0;
    for (std::size_t offset = 0; offset < cache_line; ++offset) {
        for (std::size_t size = 2 * cache_line; size <= 3 * cache_line; ++size) {
            const Bytes from = Bytes(source).subspan(offset * 7 % cache_line, size);
            std::vector<std::byte> copied(source.size()), expected(source.size());
            copy_with(stores, copied.data() + offset, from);
            std::memcpy(expected.data() + offset, from.data(), size);
            wrong += std::memcmp(copied.data(), expected.data(), copied.size()) != 0;
        }
    }
    CHECK(wrong == 0);
}

TEST_CASE("a link finds the cheapest stores, and changes its mind when the ranks move", "[shm]") {
    StoreChoice choice(16 * KiB);
    // Gives how many copies were trials.
    const auto copy = [&](int copies, std::array<float, 3> costs) {
        int trials = 0;
        for (; copies > 0; --copies) {
            const std::optional<Stores> trial = choice.next_trial();
            if (trial) choice.record(*trial, costs.at(static_cast<std::size_t>(*trial)));
            trials += trial.has_value();
        }
        return trials;
    };
    const std::array<float, 3> near{1, 1.5, 3}, far{8, 6, 2};
    copy(200, near);
    CHECK(choice.best() == Stores::ordinary);
    choice.record(Stores::ordinary, 1000);  // an interruption
    CHECK(choice.best() == Stores::ordinary);
    CHECK(copy(5000, far) < 50);
    CHECK(choice.best() == Stores::non_temporal);
    copy(2000, near);
    CHECK(choice.best() == Stores::ordinary);
    // A source that is not in the cache slows them all, and costs the reader nothing.
    copy(5000, {0.28F, 0.28F, 0.17F});
    CHECK(choice.best() == Stores::non_temporal);
    copy(5000, {0.06F, 0.06F, 0.045F});
    CHECK(choice.best() != Stores::non_temporal);
}

TEST_CASE("a link times no copy in its ring's first lap", "[shm]") {
    const std::size_t size = GENERATE(2 * KiB, 8 * KiB);
    StoreChoice choice(size);
    std::size_t copied = size;
    while (!choice.next_trial()) copied += size;
    CHECK(copied == ring_capacity);
}

TEST_CASE("a link fetches mostly by the fastest method, and notices when that changes", "[shm]") {
    FetchPolicy policy;
    Time now{};
    const auto share_of = [&](FetchMethod fastest, int transfers) {
        int taken = 0;
        for (int count = 0; count < transfers; ++count) {
            const FetchMethod method = policy.begin(MiB, now).value_or(fastest);
            now += method == fastest ? 50us : 100us;
            policy.end(method, MiB, now);
            taken += method == fastest;
        }
        return 100 * taken / transfers;
    };
    const FetchMethod first = GENERATE(FetchMethod::push, FetchMethod::read, FetchMethod::halves);
    const FetchMethod second = first == FetchMethod::push ? FetchMethod::halves : FetchMethod::push;
    CHECK(share_of(first, 100) >= 65);
    CHECK(share_of(first, 5000) >= 95);
    share_of(second, 1000);
    CHECK(share_of(second, 5000) >= 95);
}

}  // namespace
}  // namespace srd::shm
