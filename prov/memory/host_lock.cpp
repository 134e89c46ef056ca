// The locks are in a System V segment that has no key and is marked for removal. So it goes with the last
// process that uses it, and has no name that another user could take first. Processes find it by its creator
// and size in the kernel's list.
#include "memory/host_lock.hpp"

#include <sys/shm.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "base/cancellation.hpp"
#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/random.hpp"

namespace srd {
namespace {

constexpr int most_yields = 20;
// Tries are counted too, so time for which all were stopped does not use the patience up.
constexpr Duration stripe_patience = 1s;
constexpr unsigned fewest_tries = 200;

class alignas(cache_line) Stripe {
public:
    Stripe() {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        const int error = pthread_mutex_init(&mutex_, &attributes);
        pthread_mutexattr_destroy(&attributes);
        if (error != 0) refuse(error, "the kernel has no robust futexes");
    }

    // A stopped holder will go on with its update, so the lock cannot be taken from it.
    bool lock() {
        for (int yields = 0; !try_lock(); ++yields, std::this_thread::yield()) {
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
    void unlock() { pthread_mutex_unlock(&mutex_); }

private:
    bool try_lock() {
        const int error = pthread_mutex_trylock(&mutex_);
        return error == 0 || (error == EOWNERDEAD && pthread_mutex_consistent(&mutex_) == 0);
    }

    pthread_mutex_t mutex_;
    std::atomic<Time> wanted_since_{};
    std::atomic<unsigned> vain_tries_ = 0;  // since it last changed hands
    std::atomic<pid_t> holder_ = 0;
};

struct DetachSegment {
    void operator()(void* segment) const { ::shmdt(segment); }
};

bool attach_failed(const void* address) { return reinterpret_cast<std::intptr_t>(address) == -1; }

}  // namespace

struct HostLock::Table {
    // These also tell our segments from another program's.
    enum class Role : std::uint64_t { candidate = 0x5d1d'70c4'a70b'1c01, withdrawn, chosen };
    using Attached = std::unique_ptr<Table, DetachSegment>;

    // It stays attached, also in a forked child.
    static Table* of_this_user() try {
        static constinit std::atomic<Table*> table = nullptr;
        Table* known = table;
        if (known) return known;
        Attached elected = elect();
        return table.compare_exchange_strong(known, elected.get()) ? elected.release() : known;
    } catch (const Error& error) {
        if (error.code() != ENOSYS && error.code() != EPERM) throw;
        return nullptr;
    }

    // Of two that stand at once, at least one sees the other, and either follows it or withdraws it. So only
    // one is ever chosen, and nobody waits for a process that has stopped.
    static Attached elect() {
        if (Attached chosen = find_chosen(std::nullopt)) return chosen;
        for (unsigned backoff_us = 100;; backoff_us = std::min(2 * backoff_us, 50'000U)) {
            const int id = checked(::shmget(IPC_PRIVATE, sizeof(Table), 0600), "shmget");
            Attached own = stand(id);
            if (Attached chosen = find_chosen(id)) return chosen;
            if (Role role = Role::candidate; own->role.compare_exchange_strong(role, Role::chosen))
                return own;
            own = nullptr;
            pause_for(1us * (unguessable<unsigned>() % backoff_us));
        }
    }

    static Attached stand(int id) {
        void* const address = ::shmat(id, nullptr, 0);
        const int error = errno;
        ::shmctl(id, IPC_RMID, nullptr);
        if (attach_failed(address)) refuse(error, "shmat: ", std::generic_category().message(error));
        Attached own(static_cast<Table*>(address));
        new (&own->stripes) decltype(stripes);
        own->role = Role::candidate;
        return own;
    }

    // With a candidate of our own, it withdraws the others.
    static Attached find_chosen(std::optional<int> own_id) {
        shm_info usage{};
        const int last = checked(::shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&usage)), "shmctl");
        for (int index = 0; index <= last; ++index) {
            shmid_ds status{};
            const int id = ::shmctl(index, SHM_STAT, &status);
            if (id < 0 || id == own_id || !may_be_ours(status)) continue;
            Attached other = attach(id);
            if (!other) continue;
            if (Role role = Role::candidate; own_id)
                other->role.compare_exchange_strong(role, Role::withdrawn);
            if (other->role == Role::chosen) return other;
        }
        return nullptr;
    }

    // Null if it has gone meanwhile. By then its id may even be another's.
    static Attached attach(int id) {
        void* const address = ::shmat(id, nullptr, 0);
        if (attach_failed(address)) {
            if (errno != EINVAL && errno != EIDRM && errno != EACCES) checked(-1, "shmat");
            return nullptr;
        }
        Attached table(static_cast<Table*>(address));
        shmid_ds status{};
        return ::shmctl(id, IPC_STAT, &status) == 0 && may_be_ours(status) ? std::move(table) : nullptr;
    }

    static bool may_be_ours(const shmid_ds& status) {
        return status.shm_perm.cuid == ::geteuid() && status.shm_perm.uid == ::geteuid() &&
               (status.shm_perm.mode & (SHM_DEST | 0777)) == (SHM_DEST | 0600) &&
               status.shm_segsz == sizeof(Table);
    }

    std::atomic<Role> role;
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
