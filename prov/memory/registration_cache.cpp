#include "memory/registration_cache.hpp"

#include <map>
#include <mutex>

#include "base/descriptor.hpp"
#include "base/list.hpp"
#include "base/log.hpp"
#include "memory/unmap_monitor.hpp"

namespace srd {
namespace {

struct Key {
    Key(MutableBytes memory, Rights rights) : rights(rights) {
        range.begin = reinterpret_cast<std::uintptr_t>(memory.data());
        range.end = range.begin + memory.size();
    }

    // By rights, then by start, and the longer first.
    bool operator<(const Key& other) const {
        return std::tuple(rights, range.begin, other.range.end) <
               std::tuple(other.rights, other.range.begin, range.end);
    }

    bool serves(const Key& request) const {
        if (rights != request.rights) return false;
        const bool remote = rights.remote_read || rights.remote_write;
        return remote ? range == request.range : range.contains(request.range);
    }

    AddressRange pages() const {
        return {range.begin / page_size() * page_size(), round_up(range.end, page_size())};
    }

    Rights rights;
    AddressRange range;
};

struct Unwatch {
    AddressRange pages;
    void operator()(UnmapMonitor* monitor) const { monitor->unwatch(pages); }
};
using Watch = std::unique_ptr<UnmapMonitor, Unwatch>;

struct Entry : Hook<> {
    Entry(const Key& key, Watch watch, SharedRegistration registration)
        : key(key), watch(std::move(watch)), registration(std::move(registration)) {}

    bool in_use() const { return registration.use_count() > 1; }

    Key key;
    Watch watch;
    SharedRegistration registration;
};

class RegistrationCache final : public Registrar {
public:
    RegistrationCache(Registrar& device, CacheLimits limits, UnmapMonitor& monitor)
        : device_(device), limits_(limits), monitor_(monitor), name_(concat(device.name(), ", cached")) {}

    const char* name() const override { return name_.c_str(); }
    bool pins() const override { return true; }

    SharedRegistration register_memory(MutableBytes memory, Rights rights) override {
        const auto ask_device = [&] { return device_.register_memory(memory, rights); };
        if (!monitor_.catch_up()) return retry_after_eviction(ask_device);  // no entry can be trusted

        const Key key(memory, rights);
        UnmapMonitor::Cursor before = 0;
        Watch watch;
        {
            const Locked locked(*this);
            while (const auto change = monitor_.next_change(cursor_))
                forget_if([&](const Entry& entry) { return entry.key.range.overlaps(*change); });
            if (Entry* entry = find(key)) {
                by_age_.push_back(*entry);
                return entry->registration;
            }
            // Watching comes before pinning, or a change between the two would be missed.
            before = cursor_;
            watch = admit(key.pages());
        }
        SharedRegistration registration = retry_after_eviction(ask_device);
        if (!watch) return registration;

        // Other callers may meanwhile have taken the news of a change, the room, or the same pages.
        const Locked locked(*this);
        while (const auto change = monitor_.next_change(before)) {
            if (key.range.overlaps(*change)) return registration;
        }
        if (!find(key) && make_room(key.pages())) insert(key, std::move(watch), registration);
        return registration;
    }

    // The kernel does not report what becomes of another driver's memory.
    SharedRegistration register_dma_buffer(MutableBytes memory, DmaBuffer buffer, Rights rights) override {
        return retry_after_eviction([&] { return device_.register_dma_buffer(memory, buffer, rights); });
    }

    void retire(const Registration& registration) override {
        device_.retire(registration);
        const Locked locked(*this);
        forget_if([&](const Entry& entry) { return entry.registration.get() == &registration; });
    }

private:
    // Holds the mutex. What is forgotten meanwhile is deregistered once it has let go.
    struct Locked {
        explicit Locked(RegistrationCache& cache) : cache(cache), lock(cache.mutex_) {}
        ~Locked() { forgotten.swap(cache.forgotten_); }

        RegistrationCache& cache;
        std::multimap<Key, Entry> forgotten;
        std::lock_guard<std::mutex> lock;
    };

    // No entry serves another, so only the nearest can serve a request.
    Entry* find(const Key& key) {
        auto nearest = entries_.upper_bound(key);
        if (nearest == entries_.begin()) return nullptr;
        --nearest;
        return nearest->first.serves(key) ? &nearest->second : nullptr;
    }

    void insert(const Key& key, Watch watch, const SharedRegistration& registration) {
        auto next = entries_.upper_bound(key);
        while (next != entries_.end() && key.serves(next->first)) forget((next++)->second);
        by_age_.push_back(entries_.try_emplace(next, key, key, std::move(watch), registration)->second);
        bytes_ += key.pages().size();
    }

    // Null if the pages cannot be watched, or entries in use leave no room.
    Watch admit(AddressRange pages) {
        if (pages.size() > limits_.bytes || !monitor_.watch(pages)) return nullptr;
        Watch watch(&monitor_, {pages});
        return make_room(pages) ? std::move(watch) : nullptr;
    }

    bool make_room(AddressRange pages) {
        const auto fits = [&] {
            return entries_.size() < limits_.count && fits_within(bytes_, pages.size(), limits_.bytes);
        };
        for (Entry& entry : by_age_) {
            if (fits()) break;
            if (!entry.in_use()) forget(entry);
        }
        return fits();
    }

    // What we keep for later may be what exhausts the device, or RLIMIT_MEMLOCK.
    SharedRegistration retry_after_eviction(auto ask_device) {
        try {
            return ask_device();
        } catch (const Error& error) {
            const bool bad_request = error.code() == EFAULT || error.code() == FI_EINVAL;
            const Locked locked(*this);
            if (bad_request || !forget_if([](const Entry& entry) { return !entry.in_use(); })) throw;
        }
        return ask_device();
    }

    bool forget_if(auto unwanted) {
        const std::size_t before = entries_.size();
        for (Entry& entry : by_age_) {
            if (unwanted(entry)) forget(entry);
        }
        return entries_.size() < before;
    }

    // Whoever still uses the registration keeps it.
    void forget(Entry& entry) {
        bytes_ -= entry.key.pages().size();
        entry.unlink();
        forgotten_.insert(entries_.extract(entry.key));
    }

    Registrar& device_;
    CacheLimits limits_;
    UnmapMonitor& monitor_;
    std::string name_;
    std::mutex mutex_;  // guards what follows, and is never held while the device works
    UnmapMonitor::Cursor cursor_ = 0;
    List<Entry> by_age_;  // the least recently used first
    std::map<Key, Entry> entries_;
    std::multimap<Key, Entry> forgotten_;
    std::size_t bytes_ = 0;
};

std::unique_ptr<Registrar> no_cache(const auto&... reason) {
    log::info("the registration cache is off: ", reason...);
    return nullptr;
}

}  // namespace

std::unique_ptr<Registrar> with_cache(Registrar& device, CacheLimits limits) {
    if (limits.count == 0) return no_cache("FI_SRD_MR_CACHE_COUNT is 0");
    if (limits.bytes == 0) return no_cache("FI_SRD_MR_CACHE_BYTES is 0");
    if (!device.pins()) return no_cache("registration by ", device.name(), " pins nothing");
    try {
        return with_cache(device, limits, UnmapMonitor::of_this_process());
    } catch (const Error& error) {
        return no_cache("the kernel will not report unmaps (", error.what(),
                        "); in a container, allow userfaultfd in the seccomp profile");
    }
}

std::unique_ptr<Registrar> with_cache(Registrar& device, CacheLimits limits, UnmapMonitor& monitor) {
    return std::make_unique<RegistrationCache>(device, limits, monitor);
}

}  // namespace srd
