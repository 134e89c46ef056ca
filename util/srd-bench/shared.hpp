#pragma once

#include <sys/mman.h>

#include <new>
#include <type_traits>

#include "failure.hpp"

namespace bench {

// An object that stays common to this process and the children that it forks afterwards.
template <typename T>
requires std::is_trivially_destructible_v<T>
class Shared {
public:
    Shared() {
        void* memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        or_fail(memory == MAP_FAILED ? -1 : 0, "map shared memory");
        object_ = new (memory) T;
    }
    Shared(const Shared&) = delete;
    Shared& operator=(const Shared&) = delete;
    ~Shared() { munmap(object_, sizeof(T)); }

    T& operator*() const { return *object_; }

private:
    T* object_;
};

}  // namespace bench
