// The fabrics or the domains that the program has open, oldest first, for fi_getinfo.
#pragma once

#include <mutex>
#include <vector>

#include "base/per_process.hpp"

namespace srd::api {

// A member of each such object, and its last.
template <class T>
class Listed {
public:
    explicit Listed(const T& object) : object_(object) {
        const std::lock_guard lock(all().mutex);
        all().objects.push_back(&object);
    }
    Listed(const Listed&) = delete;
    ~Listed() {
        const std::lock_guard lock(all().mutex);
        std::erase(all().objects, &object_);
    }

    // Until `visit` gives true, and says whether it has. None closes meanwhile.
    static bool any(auto visit) {
        const std::lock_guard lock(all().mutex);
        return std::ranges::any_of(all().objects, [&](const T* object) { return visit(*object); });
    }

private:
    struct All {
        std::mutex mutex;
        std::vector<const T*> objects;
    };
    static All& all() { return per_process<All>(); }

    const T& object_;
};

}  // namespace srd::api
