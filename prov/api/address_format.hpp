// Addresses as a program sees them: our own 32 bytes, or 64 with several contexts, or a sockaddr, which has
// no room for the qkey.
#pragma once

#include <array>
#include <optional>

#include "device/interfaces.hpp"
#include "rdm/name.hpp"

namespace srd::api {

class AddressFormat {
public:
    struct Encoded {
        std::array<std::byte, sizeof(rdm::Name)> storage;
        std::size_t size;
    };

    // Throws for a format that we lack.
    explicit AddressFormat(std::uint32_t format);

    std::uint32_t number() const { return format_; }
    bool is_native() const;
    Family family() const;

    Encoded encode(const rdm::Name& name) const;
    // Of the one that starts here. Nothing if its first bytes do not tell.
    std::optional<std::size_t> size_at(const void* address) const;
    // Nothing if it is malformed. Without a size, the program vouches that a whole address is there.
    std::optional<rdm::Name> decode(const void* address, std::size_t size = SIZE_MAX) const;
    // Throws instead, and gives nothing only for a null address.
    std::optional<Address> decode_given(const void* address, std::size_t size) const;

    // The convention of fi_getname and fi_av_lookup: copies what fits, and sets `size` to what it takes.
    bool copy_out(const rdm::Name& name, void* buffer, std::size_t& size) const;
    // In place of an fi_info's address.
    void store(const Address& address, void*& field, std::size_t& size) const;

private:
    std::uint32_t format_;
};

// As resolve_host(). With no service, `node` may also be an address as fi_av_straddr spells it.
Address resolve_address(const char* node, const char* service, Family family, bool numeric_only);

}  // namespace srd::api
