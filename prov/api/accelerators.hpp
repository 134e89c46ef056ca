// A domain's accelerators, each opened when a region first names it.
#pragma once

#include <rdma/fi_domain.h>

#include <atomic>
#include <map>
#include <mutex>

#include "memory/accelerator.hpp"

namespace srd::api {

class Accelerators {
public:
    // The program's copies take the place of the drivers', for every kind of accelerator. No worker may be
    // copying meanwhile.
    void set_overrides(const fi_hmem_override_ops& overrides);
    bool overridden() const { return overridden_; }

    // Throws if it is not there.
    Accelerator& open(fi_hmem_iface kind, int device);

private:
    std::mutex mutex_;
    std::atomic<bool> overridden_ = false;
    fi_hmem_override_ops overrides_{};
    std::map<std::pair<fi_hmem_iface, int>, std::unique_ptr<Accelerator>> open_;
};

}  // namespace srd::api
