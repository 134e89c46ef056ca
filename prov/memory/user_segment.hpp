// Memory that one user's processes on a host share, and that goes with the last of them.
//
// It is a System V segment that has no key and is marked for removal, so it has no name that another user
// could take first. Processes find it in the kernel's list, by its creator, its size and what it holds.
#pragma once

#include <pthread.h>

#include <functional>
#include <memory>
#include <optional>

#include "base/bytes.hpp"

namespace srd {

class UserSegment {
public:
    struct Kind {
        std::size_t size;  // no other kind has the same
        std::function<void(void* contents)> fill;
        std::function<bool(const void* contents)> is_wanted;
    };

    static std::optional<UserSegment> find(const Kind& kind) { return find_chosen(kind, std::nullopt); }
    static UserSegment find_or_make(const Kind& kind);

    template <class Contents>
    Contents& as() const {
        return *reinterpret_cast<Contents*>(reinterpret_cast<std::byte*>(header_.get()) + cache_line);
    }
    // It then stays attached for good, also in a forked child.
    void keep() { static_cast<void>(header_.release()); }

private:
    struct Header;
    struct Detach {
        void operator()(Header* header) const;
    };

    explicit UserSegment(void* address) : header_(static_cast<Header*>(address)) {}
    static UserSegment stand(const Kind& kind, int id);
    static std::optional<UserSegment> find_chosen(const Kind& kind, std::optional<int> own_id);
    static std::optional<UserSegment> attach(const Kind& kind, int id);

    std::unique_ptr<Header, Detach> header_;
};

// For such memory. A holder's death frees it.
class SharedMutex {
public:
    SharedMutex();
    SharedMutex(const SharedMutex&) = delete;

    void lock();
    bool try_lock() { return is_held_after(pthread_mutex_trylock(&mutex_)); }
    void unlock() { pthread_mutex_unlock(&mutex_); }

private:
    bool is_held_after(int error) {
        return error == 0 || (error == EOWNERDEAD && pthread_mutex_consistent(&mutex_) == 0);
    }

    pthread_mutex_t mutex_;
};

}  // namespace srd
