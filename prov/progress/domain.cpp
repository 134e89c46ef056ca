#include "progress/domain.hpp"

#include <pthread.h>
#include <unistd.h>

#include "base/log.hpp"

namespace srd::rdm {
namespace {

constexpr Duration delivery_bound = 2s;
constexpr Duration goodbye_bound = 200ms;

struct OpenDomains {
    std::mutex mutex;
    List<Domain> list;
};

// Never destroyed: libfabric's destructor calls us after static objects have gone. A forked child starts
// afresh, since the mutex may have been held.
OpenDomains& open_domains() {
    alignas(OpenDomains) static std::byte storage[sizeof(OpenDomains)];
    static OpenDomains* const domains = [] {
        pthread_atfork(nullptr, nullptr, [] { new (storage) OpenDomains; });
        return new (storage) OpenDomains;
    }();
    return *domains;
}

void print_stats(const Stats& stats) try {
    log::tell_user(concat("srd stats: pid=", ::getpid(), ' ', to_string(stats)));
} catch (const std::bad_alloc&) {
    log::warn("there is no memory to print an endpoint's counters");  // which must not stop it closing
}

}  // namespace

Domain::Domain(Settings settings, bool automatic_progress)
    : settings_(std::move(settings)), process_(::getpid()), thread_(lock_, triggers_, automatic_progress) {
    const std::lock_guard guard(open_domains().mutex);
    open_domains().list.push_back(*this);
}

Domain::~Domain() {
    const std::lock_guard guard(open_domains().mutex);
    unlink();
}

bool Domain::inherited() const { return ::getpid() != process_; }

void Domain::revoke(const MemoryOwner& region) {
    triggers_.remove_if([&](const Counter&, const Trigger& trigger) {
        const auto* transfer = std::get_if<Trigger::Transfer>(&trigger.work);
        if (!transfer || !transfer->request.uses(region)) return false;
        transfer->endpoint->report_cancelled(transfer->request);
        return true;
    });
    for (Endpoint* endpoint : endpoints_) {
        while (!endpoint->revoke(region)) endpoint->poll(QueuePair::Depth::thorough);
    }
    triggers_.fire_due();
}

std::unique_ptr<Endpoint> Domain::open(const Endpoint::Options& options) {
    return std::make_unique<Endpoint>(settings_, regions_, thread_.alarm(), options);
}

void Domain::start(Endpoint& endpoint, const Bindings& bindings) {
    {
        const auto guard = lock();
        endpoint.start(bindings);
        endpoints_.push_back(&endpoint);
    }
    try {
        thread_.add(endpoint);
    } catch (...) {
        const auto guard = lock();
        std::erase(endpoints_, &endpoint);
        throw;
    }
}

void Domain::stop(Endpoint& endpoint) {
    thread_.remove(endpoint);
    wind_down(std::array{&endpoint});
}

void Domain::wind_down(std::span<Endpoint* const> endpoints) {
    const auto for_each_locked = [&](auto action) {
        const BiasedLock::Guard guard(lock_, BiasedLock::Caller::helper);
        for (Endpoint* endpoint : endpoints) {
            if (std::find(endpoints_.begin(), endpoints_.end(), endpoint) != endpoints_.end())
                action(*endpoint);
        }
    };
    const auto poll_until_settled = [&](Duration bound) {
        for (const Time deadline = Clock::now() + bound; Clock::now() < deadline;) {
            bool worked = false, owing = false;
            for_each_locked([&](Endpoint& endpoint) {
                worked |= endpoint.poll(QueuePair::Depth::thorough);
                owing |= endpoint.owes_delivery();
            });
            if (!owing) return true;
            if (!worked) std::this_thread::sleep_for(20us);
        }
        return false;
    };

    for_each_locked([&](Endpoint& endpoint) {
        triggers_.remove_if(
            [&](const Counter&, const Trigger& trigger) { return trigger.transfer_on(endpoint); });
        endpoint.begin_closing();
    });
    if (!poll_until_settled(delivery_bound))
        log::warn("an endpoint closed before a peer had taken all that it sent");
    for_each_locked([](Endpoint& endpoint) { endpoint.say_goodbye(); });
    poll_until_settled(goodbye_bound);
    for_each_locked([&](Endpoint& endpoint) {
        if (settings_.print_stats) print_stats(endpoint.stats());
        std::erase(endpoints_, &endpoint);
    });
}

void Domain::shut_down_all() {
    const std::lock_guard guard(open_domains().mutex);
    for (Domain& domain : open_domains().list) {
        const auto wind_down_all = [&domain] {
            const auto endpoints = [&] {
                const auto guard = domain.lock();
                return domain.endpoints_;
            }();
            domain.wind_down(endpoints);
        };
        domain.thread_.stop(wind_down_all, Clock::now() + delivery_bound + 2 * goodbye_bound);
    }
}

}  // namespace srd::rdm
