#include "completion/counter.hpp"

#include <thread>

#include "support/catch.hpp"

namespace srd::rdm {
namespace {

struct NotingTrigger final : Trigger {
    NotingTrigger(std::vector<int>& fired, TriggerRank rank) : Trigger(rank, nullptr), fired(fired) {}
    bool fire() noexcept override {
        fired.push_back(static_cast<int>(rank.threshold));
        return true;
    }

    std::vector<int>& fired;
};

struct CounterAtHome {
    void arm(int threshold) {
        counter->arm(
            std::make_unique<NotingTrigger>(fired, ranks.emplace_back(counter->rank_for(threshold))));
    }
    std::size_t disarm_all() const {
        TriggerQueue disarmed;
        for (const TriggerRank rank : ranks)
            counter->disarm_if(
                rank, [](const Trigger&) { return true; }, disarmed);
        return disarmed.size();
    }

    Deferred home;
    std::shared_ptr<Counter> counter =
        std::make_shared<Counter>([this]() -> Deferred& { return home; }, false);
    std::vector<int> fired;
    std::vector<TriggerRank> ranks;
};

TEST_CASE_METHOD(CounterAtHome, "a trigger fires although its counter is set back first", "[progress]") {
    counter->add_successes(1);
    arm(2);
    arm(3);
    counter->add_successes(1);
    counter->set_successes(0);
    CHECK(fired.empty());
    Deferred::Runner().add(home.take());
    CHECK(fired == std::vector{2});
    CHECK(disarm_all() == 1);
}

TEST_CASE_METHOD(CounterAtHome, "a trigger that is due can no longer be disarmed", "[progress]") {
    arm(1);
    arm(2);
    counter->add_successes(1);
    CHECK(disarm_all() == 1);
    CHECK(fired == std::vector{1});
    CHECK_FALSE(counter->has_triggers());
    Deferred::Runner().add(home.take());
    CHECK(fired == std::vector{1});
}

TEST_CASE_METHOD(CounterAtHome, "triggers keep their order when several workers move the counter",
                 "[progress][threads]") {
    constexpr int each = 2000;
    counter->allow_remote_writes();
    std::vector<int> thresholds;
    while (thresholds.size() < 3 * each) arm(thresholds.emplace_back(thresholds.size() + 1));
    const auto write = [this] {
        for (int turn = 0; turn < each; ++turn) {
            Deferred own;
            counter->on_remote_write(own);
            Deferred::Runner().add(own.take());
        }
    };
    std::thread first(write), second(write);
    for (int turn = 0; turn < each; ++turn) {
        counter->add_successes(1);
        Deferred::Runner().add(home.take());
    }
    first.join();
    second.join();
    CHECK(counter->successes() == 3 * each);
    CHECK(fired == thresholds);
}

}  // namespace
}  // namespace srd::rdm
