#pragma once

#include "api/object.hpp"
#include "api/open_objects.hpp"

namespace srd::api {

class Fabric final : public Object<Fabric, fid_fabric, FI_CLASS_FABRIC> {
public:
    static int open(fi_fabric_attr* attributes, fid_fabric** result, void* context);

    explicit Fabric(void* context);

    // Until it closes.
    void keep(std::shared_ptr<void> object) {
        const std::lock_guard lock(mutex_);
        kept_.push_back(std::move(object));
    }

private:
    std::mutex mutex_;
    std::vector<std::shared_ptr<void>> kept_;
    Listed<Fabric> listed_{*this};
};

}  // namespace srd::api
