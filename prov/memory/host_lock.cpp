#include "memory/host_lock.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <utility>

#include "base/cancellation.hpp"
#include "base/clock.hpp"
#include "base/error.hpp"
#include "memory/user_segment.hpp"

namespace srd {
namespace {

constexpr int most_yields = 20;
// Tries are counted too, so time for which all were stopped does not use the patience up.
constexpr Duration stripe_patience = 1s;
constexpr unsigned fewest_tries = 200;

class alignas(cache_line) Stripe {
public:
    // A stopped holder will go on with its update, so the lock cannot be taken from it.
    bool lock() {
        for (int yields = 0; !mutex_.try_lock(); ++yields, std::this_thread::yield()) {
            if (yields < most_yields) continue;
            if (vain_tries_++ == 0) wanted_since_ = Clock::now();
            if (vain_tries_ > fewest_tries && Clock::now() - wanted_since_.load() > stripe_patience)
                refuse(FI_ETIMEDOUT, "process ", holder_.load(),
                       " has stopped amid an atomic; resume or end it");
            return false;
        }
        vain_tries_ = 0;
        holder_ = ::getpid();
        return true;
    }
    void unlock() { mutex_.unlock(); }

private:
    SharedMutex mutex_;
    std::atomic<Time> wanted_since_{};
    std::atomic<unsigned> vain_tries_ = 0;  // since it last changed hands
    std::atomic<pid_t> holder_ = 0;
};

}  // namespace

struct HostLock::Table {
    static Table* of_this_user() try {
        static constinit std::atomic<Table*> table = nullptr;
        Table* known = table;
        if (known) return known;
        UserSegment segment = UserSegment::find_or_make(
            {sizeof(Table), [](void* contents) { new (contents) Table; }, [](const void*) { return true; }});
        if (table.compare_exchange_strong(known, &segment.as<Table>())) segment.keep();
        return table;
    } catch (const Error& error) {
        if (error.code() != ENOSYS && error.code() != EPERM) throw;
        return nullptr;
    }

    // By the place in a page of 4 KiB, which is all that two mappings' addresses have in common.
    std::array<Stripe, 4 * KiB / cache_line> stripes;
};

HostLock::HostLock(std::span<const Slice> parts) : table_(parts.empty() ? nullptr : Table::of_this_user()) {
    if (!table_) return;
    std::uint64_t wanted = 0;
    for (const Slice& part : parts) {
        const auto start = reinterpret_cast<std::uintptr_t>(part.start);
        for (std::uintptr_t line = start / cache_line; line * cache_line < start + part.size; ++line)
            wanted |= 1ULL << line % table_->stripes.size();
    }
    try {
        while (held_ != wanted && !busy_) {
            const int lowest = std::countr_zero(wanted & ~held_);
            busy_ = !table_->stripes[lowest].lock();
            if (!busy_) held_ |= 1ULL << lowest;
        }
    } catch (...) {
        unlock();
        throw;
    }
}

void HostLock::unlock() {
    for (; held_ != 0; held_ &= held_ - 1) table_->stripes[std::countr_zero(held_)].unlock();
}

}  // namespace srd
