// A pinned frame is never given to another page. So an address that has the frame that it had when it was
// pinned still means the registered page, whatever has happened since. Every hit checks just that.
#include "memory/registration_cache.hpp"

#include <sys/resource.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "base/list.hpp"
#include "base/log.hpp"
#include "base/signals.hpp"
#include "memory/page_map.hpp"

namespace srd {
namespace {

// Between two looks for pages that have gone. The second keeps those to a few percent of a core.
constexpr Duration sweep_pause = 200ms;
constexpr Duration sweep_pause_per_page = 1us;

// Other threads may take what a refused one has just released.
constexpr int most_refusals = 8;

struct Key {
    Key(MutableBytes memory, Rights rights)
        : rights(rights),
          begin(reinterpret_cast<std::uintptr_t>(memory.data())),
          end(begin + memory.size()) {}

    // By rights, then by start, and the longer first.
    bool operator<(const Key& other) const {
        return std::tuple(rights, begin, other.end) < std::tuple(other.rights, other.begin, end);
    }

    bool serves(const Key& request) const {
        if (rights != request.rights) return false;
        const bool remote = rights.remote_read || rights.remote_write;
        return remote ? begin == request.begin && end == request.end
                      : begin <= request.begin && request.end <= end;
    }

    Rights rights;
    std::uintptr_t begin;
    std::uintptr_t end;
};

// It never changes, so it is checked with no lock.
struct PinnedPages {
    bool still_behind(Bytes part, const PageMap& map) const {
        return map.has_frames(part, std::span(frames).subspan(page_of(part.data()) - page_of(memory.data())));
    }

    Bytes memory;
    std::vector<PageMap::Frame> frames;
};

struct Entry : Hook<> {
    Entry(const Key& key, std::shared_ptr<const PinnedPages> pages, SharedRegistration registration)
        : key(key), pages(std::move(pages)), registration(std::move(registration)) {}

    bool in_use() const { return registration.use_count() > 1; }

    Key key;
    std::shared_ptr<const PinnedPages> pages;
    SharedRegistration registration;
    Time last_used = Clock::now();
};

// Notices a fork with no handler and no system call.
class ForkDetector {
public:
    ForkDetector() {
        constexpr int wipe_on_fork = 18;  // MADV_WIPEONFORK, which older headers lack
        checked(::madvise(page_.as<void>(), page_size(), wipe_on_fork), "MADV_WIPEONFORK");
        *page_.as<bool>() = true;
    }
    bool in_child() const { return !*page_.as<bool>(); }

private:
    Mapping page_{page_size()};
};

long page_faults() {
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

class RegistrationCache final : public Registrar {
public:
    RegistrationCache(Registrar& device, CacheLimits limits)
        : device_(device), limits_(limits), name_(concat(device.name(), ", cached")) {}

    ~RegistrationCache() override {
        if (!sweeper_ || fork_.in_child()) return;
        closing_ = true;
        wake_sweeper_.raise();
        uncancelled(::pthread_join, *sweeper_, nullptr);
    }

    const char* name() const override { return name_.c_str(); }
    bool pins() const override { return true; }

    SharedRegistration register_memory(MutableBytes memory, Rights rights) override {
        const auto ask_device = [&] { return device_.register_memory(memory, rights); };
        if (fork_.in_child()) return ask_device();  // the entries and the map are the parent's

        const Key key(memory, rights);
        if (SharedRegistration kept = look_up(key, memory)) return kept;
        if (page_count(memory) > most_pages()) return retry_after_eviction(ask_device);
        std::vector<PageMap::Frame> frames = map_.frames_of(memory);
        if (frames.empty() || !change([&] { return make_room(frames.size()); }))
            return retry_after_eviction(ask_device);

        // The device has pinned these frames if they were there before and after. One that was discarded
        // meanwhile may have come back, but not without a page fault.
        const long faults = page_faults();
        SharedRegistration registration = retry_after_eviction(ask_device);
        if (map_.has_frames(memory, frames) && page_faults() == faults)
            keep(key, {memory, std::move(frames)}, registration);
        return registration;
    }

    // The kernel does not say what becomes of another driver's memory.
    SharedRegistration register_dma_buffer(MutableBytes memory, DmaBuffer buffer, Rights rights) override {
        const auto ask_device = [&] { return device_.register_dma_buffer(memory, buffer, rights); };
        return fork_.in_child() ? ask_device() : retry_after_eviction(ask_device);
    }

    void retire(const Registration& registration) override {
        device_.retire(registration);
        if (fork_.in_child()) return;
        forget_if([&](const Entry& entry) { return entry.registration.get() == &registration; });
    }

private:
    SharedRegistration look_up(const Key& key, Bytes memory) {
        std::unique_lock lock(mutex_);
        Entry* const entry = find(key);
        if (!entry) return nullptr;
        by_age_.push_back(*entry);
        entry->last_used = Clock::now();
        const auto pages = entry->pages;
        SharedRegistration registration = entry->registration;  // keeps the frames ours during the check
        const Key found = entry->key;
        lock.unlock();

        if (pages->still_behind(memory, map_)) return registration;
        registration = nullptr;
        forget_stale(found, *pages);
        return nullptr;
    }

    // No entry serves another, so only the nearest can serve a request.
    Entry* find(const Key& key) {
        auto nearest = entries_.upper_bound(key);
        if (nearest == entries_.begin()) return nullptr;
        --nearest;
        return nearest->first.serves(key) ? &nearest->second : nullptr;
    }

    // Other callers may meanwhile have taken the room, or registered the same pages.
    void keep(const Key& key, PinnedPages pages, const SharedRegistration& registration) try {
        const auto shared = std::make_shared<const PinnedPages>(std::move(pages));
        change([&] {
            if (find(key) || !start_sweeper() || !make_room(shared->frames.size())) return false;
            if (entries_.empty()) wake_sweeper_.raise();
            auto next = entries_.upper_bound(key);
            while (next != entries_.end() && key.serves(next->first)) forget((next++)->second);
            by_age_.push_back(entries_.try_emplace(next, key, key, shared, registration)->second);
            pages_ += shared->frames.size();
            return true;
        });
    } catch (const std::bad_alloc&) {
        release_forgotten();
    }

    std::size_t most_pages() const { return limits_.bytes / page_size(); }

    // False if entries in use leave none.
    bool make_room(std::size_t pages) {
        const auto fits = [&] {
            return entries_.size() < limits_.count && fits_within(pages_, pages, most_pages());
        };
        for (Entry& entry : by_age_) {
            if (fits()) break;
            if (!entry.in_use()) forget(entry);
        }
        return fits();
    }

    // What we keep for later may be what exhausts the device, or RLIMIT_MEMLOCK. It is worth asking again
    // whichever thread has released some.
    SharedRegistration retry_after_eviction(auto ask_device) {
        for (int refusals = 1;; ++refusals) {
            const std::uint64_t releases = releases_;
            try {
                return ask_device();
            } catch (const Error& error) {
                if (error.code() == EFAULT || error.code() == FI_EINVAL || refusals == most_refusals) throw;
                forget_if([](const Entry& entry) { return !entry.in_use(); });
                release_forgotten();
                if (releases_ == releases) throw;
            }
        }
    }

    // Runs `action` under the mutex, and then deregisters what it has forgotten.
    template <class Action>
    bool change(Action action) {
        std::unique_lock lock(mutex_);
        const bool result = action();
        const bool forgot = !forgotten_.empty();
        lock.unlock();
        if (forgot) release_forgotten();
        return result;
    }

    void forget_if(auto unwanted) {
        change([&] {
            for (Entry& entry : by_age_) {
                if (unwanted(entry)) forget(entry);
            }
            return true;
        });
    }

    void forget_stale(const Key& key, const PinnedPages& pages) {
        change([&] {
            Entry* const entry = find(key);
            if (entry && entry->pages.get() == &pages) forget(*entry);
            return true;
        });
    }

    // Whoever still uses the registration keeps it.
    void forget(Entry& entry) {
        pages_ -= entry.pages->frames.size();
        entry.unlink();
        forgotten_.insert(entries_.extract(entry.key));
    }

    // Returns once the device has back all that any thread has forgotten so far.
    void release_forgotten() {
        const std::lock_guard turn(releasing_);
        std::multimap<Key, Entry> batch;
        {
            const std::lock_guard lock(mutex_);
            batch.swap(forgotten_);
        }
        if (batch.empty()) return;
        batch.clear();
        ++releases_;
    }

    bool start_sweeper() {
        if (sweeper_) return true;
        const auto run = [](void* cache) -> void* {
            static_cast<RegistrationCache*>(cache)->sweep_until_closed();
            return nullptr;
        };
        const SignalsBlocked blocked;
        pthread_t thread;
        if (pthread_create(&thread, nullptr, run, this) != 0) return false;
        pthread_setname_np(thread, "srd-cache");
        sweeper_ = thread;
        return true;
    }

    // Nothing tells us of an unmap, so this thread looks, for as long as there are entries.
    void sweep_until_closed() {
        for (Time due = never; !closing_;) {
            wait_readable(wake_sweeper_.get(), due);
            wake_sweeper_.clear();
            if (Clock::now() >= due) {
                sweep();
                due = never;
            }
            const std::lock_guard lock(mutex_);
            if (due == never && !entries_.empty())
                due = Clock::now() + sweep_pause + sweep_pause_per_page * static_cast<long>(pages_);
        }
    }

    void sweep() {
        const Time unused_since = Clock::now() - limits_.idle;
        forget_if([&](const Entry& entry) { return entry.last_used < unused_since; });
        std::unique_lock lock(mutex_);
        for (auto next = entries_.begin(); next != entries_.end();) {
            const Key key = next->first;
            const auto pages = next->second.pages;
            lock.unlock();
            if (!pages->still_behind(pages->memory, map_)) forget_stale(key, *pages);
            lock.lock();
            next = entries_.upper_bound(key);
        }
    }

    Registrar& device_;
    CacheLimits limits_;
    std::string name_;
    PageMap map_ = PageMap::with_frames();
    ForkDetector fork_;

    EventDescriptor wake_sweeper_;
    std::atomic<bool> closing_ = false;

    std::mutex releasing_;  // taken before the next
    std::atomic<std::uint64_t> releases_ = 0;

    std::mutex mutex_;    // guards what follows, and is never held while the device works
    List<Entry> by_age_;  // the least recently used first
    std::map<Key, Entry> entries_;
    std::multimap<Key, Entry> forgotten_;
    std::size_t pages_ = 0;
    std::optional<pthread_t> sweeper_;
};

std::unique_ptr<Registrar> no_cache(const auto&... reason) {
    log::info("the registration cache is off: ", reason...);
    return nullptr;
}

}  // namespace

std::unique_ptr<Registrar> with_cache(Registrar& device, CacheLimits limits) {
    if (limits.count == 0)
        return no_cache(
            "FI_SRD_MR_CACHE_COUNT is 0, or FI_MR_CACHE_MAX_COUNT or FI_MR_CACHE_MONITOR says so");
    if (limits.bytes == 0) return no_cache("FI_SRD_MR_CACHE_BYTES is 0");
    if (!device.pins()) return no_cache("registration by ", device.name(), " pins nothing");
    try {
        return std::make_unique<RegistrationCache>(device, limits);
    } catch (const Error& error) {
        return no_cache("it could not tell a replaced page (", error.what(),
                        "); register large buffers once and pass their descriptors");
    }
}

}  // namespace srd
