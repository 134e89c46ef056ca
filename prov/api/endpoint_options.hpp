// fi_getopt and fi_setopt.
#pragma once

#include "api/endpoint_setup.hpp"

namespace srd::api {

void get_option(EndpointSetup& endpoint, int level, int name, void* buffer, std::size_t* size);
void set_option(EndpointSetup& endpoint, int level, int name, const void* buffer, std::size_t size);

template <class Value>
void give_option(Value value, void* buffer, std::size_t* size) {
    if (std::exchange(required(size, "optlen"), sizeof value) < sizeof value)
        refuse(FI_ETOOSMALL, "the option takes ", sizeof value, " bytes");
    std::memcpy(&required(static_cast<char*>(buffer), "optval"), &value, sizeof value);
}

template <class Value>
Value take_option(const void* buffer, std::size_t size) {
    if (size != sizeof(Value)) refuse(FI_EINVAL, "the option takes ", sizeof(Value), " bytes");
    Value value;
    std::memcpy(&value, &required(static_cast<const char*>(buffer), "optval"), sizeof value);
    return value;
}

[[noreturn]] inline void refuse_option(int level, int name) {
    refuse(FI_ENOPROTOOPT, "there is no option ", name, " at level ", level);
}

}  // namespace srd::api
