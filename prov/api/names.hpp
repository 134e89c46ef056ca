// What the calls of fi_cm(3) share, whatever their object.
#pragma once

#include "api/domain.hpp"

namespace srd::api {

inline int give_name(const Domain& domain, const Name& name, void* buffer, std::size_t* size) {
    return domain.address_format().copy_out(name, buffer, required(size, "addrlen")) ? 0 : -FI_ETOOSMALL;
}

inline Name take_name(const Domain& domain, const void* name, std::size_t size) {
    required(static_cast<const char*>(name), "addr");
    return domain.address_format().decode_given(name, size).value_or(Address{});
}

// fi_cm(3): what does not fit is cut off.
inline Bytes connection_data(const void* data, std::size_t size) {
    if (size > 0) required(static_cast<const char*>(data), "param");
    return {static_cast<const std::byte*>(data), std::min(size, limits::connection_data_size)};
}

template <class Endpoint>
int get_name(fid* object, void* buffer, std::size_t* size) {
    const Endpoint& self = Endpoint::from(object);
    return give_name(self.domain(), self.name(), buffer, size);
}

template <class Endpoint>
int set_name(fid* object, void* name, std::size_t size) {
    Endpoint& self = Endpoint::from(object);
    self.set_name(take_name(self.domain(), name, size).first);
    return 0;
}

}  // namespace srd::api
