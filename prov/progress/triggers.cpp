#include "progress/triggers.hpp"

#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

void run(const Trigger::Transfer& transfer) { transfer.endpoint->post_unattended(transfer.request); }

void run(const Trigger::CounterUpdate& update) {
    update.counter->set_successes(update.value + (update.add ? update.counter->successes() : 0));
}

}  // namespace

void Triggers::arm(Counter& counter, std::uint64_t threshold, Trigger trigger) {
    armed_.emplace(std::pair(&counter, threshold), std::move(trigger));
    ++counter.armed_triggers;
    changed_.push_back(counter);
    fire();
}

void Triggers::fire() {
    while (Counter* counter = changed_.pop_front()) {
        // As they stand now: a trigger that sets the counter back does not hold up its equals.
        const std::uint64_t successes = counter->successes();
        const std::uint64_t total = std::max(successes, successes + counter->errors());
        auto position = armed_.lower_bound({counter, 0});
        while (position != armed_.end() && position->first <= std::pair(counter, total)) {
            if (!position->second.deferred && position->first.second > successes) {
                ++position;
                continue;
            }
            const auto due = armed_.extract(position++);
            --counter->armed_triggers;
            std::visit([](const auto& work) { run(work); }, due.mapped().work);
        }
    }
}

std::size_t Triggers::remove_if(const std::function<bool(const Counter&, const Trigger&)>& unwanted,
                                std::size_t limit) {
    std::size_t removed = 0;
    return std::erase_if(armed_, [&](const auto& entry) {
        Counter& counter = *entry.first.first;
        if (removed == limit || !unwanted(counter, entry.second)) return false;
        --counter.armed_triggers;
        ++removed;
        return true;
    });
}

}  // namespace srd::rdm
