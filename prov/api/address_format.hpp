// Addresses as a program sees them: our own 32 bytes, or a sockaddr, which has no room for the qkey.
#pragma once

#include <array>
#include <optional>

#include "device/address.hpp"
#include "device/interfaces.hpp"

namespace srd::api {

class AddressFormat {
public:
    struct Encoded {
        std::array<std::byte, sizeof(Address)> storage;
        std::size_t size;
    };

    // Throws for a format that we lack.
    explicit AddressFormat(std::uint32_t format);

    std::uint32_t number() const { return format_; }
    bool is_native() const;
    Family family() const;

    Encoded encode(const Address& address) const;
    // Nothing if it is malformed. Without a size, the program vouches that a whole address is there.
    std::optional<Address> decode(const void* address, std::size_t size = SIZE_MAX) const;
    // Throws instead, and gives nothing only for a null address.
    std::optional<Address> decode_given(const void* address, std::size_t size) const;

    // The convention of fi_getname and fi_av_lookup: copies what fits, and sets `size` to what it takes.
    bool copy_out(const Address& address, void* buffer, std::size_t& size) const;

private:
    std::uint32_t format_;
};

}  // namespace srd::api
