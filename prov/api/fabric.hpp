#pragma once

#include "api/object.hpp"

namespace srd::api {

class Fabric final : public Object<Fabric, fid_fabric, FI_CLASS_FABRIC> {
public:
    static int open(fi_fabric_attr* attributes, fid_fabric** result, void* context);

    explicit Fabric(void* context);
};

}  // namespace srd::api
