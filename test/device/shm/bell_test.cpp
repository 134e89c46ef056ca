// The bell's own code, run on a model of arm64: x86 would hide a missing order.
#include "device/shm/bell.hpp"

#include <climits>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "support/catch.hpp"

namespace srd::shm {
namespace {

// Its stores stay unseen for as long as they may: until it makes an access that is ordered after them. Even a
// sequentially consistent store does not hold back a weaker load.
struct WeakCore {
    void begin_access() {
        if (accesses++ != interrupt_at) return;
        interruption();
        running = this;
    }
    void flush() {
        for (const auto& store : std::exchange(unseen, {})) store();
    }

    static inline WeakCore* running = nullptr;
    std::vector<std::function<void()>> unseen;
    bool has_ordered_store = false;
    unsigned accesses = 0, interrupt_at = UINT_MAX;
    std::function<void()> interruption;
};

template <class T>
class WeakAtomic {
public:
    T load(std::memory_order order = std::memory_order_seq_cst) const {
        WeakCore& core = *WeakCore::running;
        core.begin_access();
        if (order == std::memory_order_seq_cst && core.has_ordered_store) core.flush();
        return value_;
    }
    void store(T value, std::memory_order order = std::memory_order_seq_cst) {
        change(order, [this, value] { value_ = value; });
    }
    void fetch_or(T bits, std::memory_order order = std::memory_order_seq_cst) {
        change(order, [this, bits] { value_ |= bits; });
    }

private:
    static void change(std::memory_order order, std::function<void()> effect) {
        WeakCore& core = *WeakCore::running;
        core.begin_access();
        core.unseen.push_back(std::move(effect));
        core.has_ordered_store = order == std::memory_order_seq_cst;
    }

    T value_ = 0;
};

// Whether there is an interleaving in which the owner sleeps, and the writer does not know it.
bool can_lose_wake_up() {
    for (const bool owner_is_first : {false, true}) {
        for (unsigned point = 0; point <= 3; ++point) {
            BasicBell<WeakAtomic> bell;
            WeakCore owner, writer;
            std::optional<bool> sleeps, wakes;
            const std::function<void()> run_owner = [&] {
                WeakCore::running = &owner;
                if (!sleeps) sleeps = bell.fall_asleep(1);
            };
            const std::function<void()> run_writer = [&] {
                WeakCore::running = &writer;
                if (!wakes) wakes = bell.ring(1) != 0;
            };
            WeakCore& first = owner_is_first ? owner : writer;
            first.interrupt_at = point;
            first.interruption = owner_is_first ? run_writer : run_owner;
            (owner_is_first ? run_owner : run_writer)();
            first.interruption();
            WeakCore::running = nullptr;
            if (*sleeps && !*wakes) return true;
        }
    }
    return false;
}

TEST_CASE("the bell loses no wake-up on a CPU that lets loads pass stores", "[shm]") {
    CHECK_FALSE(can_lose_wake_up());
}

}  // namespace
}  // namespace srd::shm
