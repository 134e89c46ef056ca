#include "memory/user_segment.hpp"

#include <sys/shm.h>
#include <unistd.h>

#include <atomic>

#include "base/cancellation.hpp"
#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/random.hpp"

namespace srd {
namespace {

// These also tell our segments from another program's.
enum class Role : std::uint64_t { candidate = 0x5d1d'70c4'a70b'1c01, withdrawn, chosen };

bool attach_failed(const void* address) { return reinterpret_cast<std::intptr_t>(address) == -1; }

bool may_be_of(const UserSegment::Kind& kind, const shmid_ds& status) {
    return status.shm_perm.cuid == ::geteuid() && status.shm_perm.uid == ::geteuid() &&
           (status.shm_perm.mode & (SHM_DEST | 0777)) == (SHM_DEST | 0600) &&
           status.shm_segsz == cache_line + kind.size;
}

}  // namespace

struct UserSegment::Header {
    std::atomic<Role> role;
};

void UserSegment::Detach::operator()(Header* header) const { ::shmdt(header); }

// Of two that stand at once, at least one sees the other, and either follows it or withdraws it. So only one
// is ever chosen, and nobody waits for a process that has stopped.
UserSegment UserSegment::find_or_make(const Kind& kind) {
    if (std::optional<UserSegment> chosen = find(kind)) return std::move(*chosen);
    for (unsigned backoff_us = 100;; backoff_us = std::min(2 * backoff_us, 50'000U)) {
        const int id = checked(::shmget(IPC_PRIVATE, cache_line + kind.size, SHM_NORESERVE | 0600), "shmget");
        UserSegment own = stand(kind, id);
        if (std::optional<UserSegment> chosen = find_chosen(kind, id)) return std::move(*chosen);
        if (Role role = Role::candidate; own.header_->role.compare_exchange_strong(role, Role::chosen))
            return own;
        own.header_ = nullptr;
        pause_for(1us * (unguessable<unsigned>() % backoff_us));
    }
}

UserSegment UserSegment::stand(const Kind& kind, int id) {
    void* const address = ::shmat(id, nullptr, 0);
    const int error = errno;
    ::shmctl(id, IPC_RMID, nullptr);
    if (attach_failed(address)) refuse(error, "shmat: ", std::generic_category().message(error));
    UserSegment own(address);
    kind.fill(&own.as<std::byte>());
    own.header_->role = Role::candidate;
    return own;
}

// With a candidate of our own, it withdraws the others.
std::optional<UserSegment> UserSegment::find_chosen(const Kind& kind, std::optional<int> own_id) {
    shm_info usage{};
    const int last = checked(::shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&usage)), "shmctl");
    for (int index = 0; index <= last; ++index) {
        shmid_ds status{};
        const int id = ::shmctl(index, SHM_STAT, &status);
        if (id < 0 || id == own_id || !may_be_of(kind, status)) continue;
        std::optional<UserSegment> other = attach(kind, id);
        if (!other || other->header_->role == Role{} || !kind.is_wanted(&other->as<std::byte>())) continue;
        if (Role role = Role::candidate; own_id)
            other->header_->role.compare_exchange_strong(role, Role::withdrawn);
        if (other->header_->role == Role::chosen) return other;
    }
    return std::nullopt;
}

// Nothing if it has gone meanwhile. By then its id may even be another's.
std::optional<UserSegment> UserSegment::attach(const Kind& kind, int id) {
    void* const address = ::shmat(id, nullptr, 0);
    if (attach_failed(address)) {
        if (errno != EINVAL && errno != EIDRM && errno != EACCES) checked(-1, "shmat");
        return std::nullopt;
    }
    UserSegment segment(address);
    shmid_ds status{};
    if (::shmctl(id, IPC_STAT, &status) != 0 || !may_be_of(kind, status)) return std::nullopt;
    return segment;
}

SharedMutex::SharedMutex() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    const int error = pthread_mutex_init(&mutex_, &attributes);
    pthread_mutexattr_destroy(&attributes);
    if (error != 0) refuse(error, "the kernel has no robust futexes");
}

void SharedMutex::lock() {
    const int error = pthread_mutex_lock(&mutex_);
    if (!is_held_after(error)) refuse(error, "a lock that processes share is broken");
}

}  // namespace srd
