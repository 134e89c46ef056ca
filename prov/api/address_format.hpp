// Addresses as a program sees them: our own names, or a sockaddr, which has one address and no qkey.
#pragma once

#include <array>
#include <optional>

#include "device/interfaces.hpp"
#include "device/name.hpp"

namespace srd::api {

class AddressFormat {
public:
    using Encoded = Name::Encoded;

    // Throws for a format that we lack.
    explicit AddressFormat(std::uint32_t format);

    std::uint32_t number() const { return format_; }
    bool is_native() const;
    Family family() const;

    Encoded encode(const Name& name) const;
    // Of the one that starts here. Nothing if its first bytes do not tell.
    std::optional<std::size_t> size_at(const void* address) const;
    // Nothing if it is malformed. Without a size, the program vouches that a whole address is there.
    std::optional<Name> decode(const void* address, std::size_t size = SIZE_MAX) const;
    // Throws instead, and gives nothing only for a null address.
    std::optional<Name> decode_given(const void* address, std::size_t size) const;

    // The convention of fi_getname and fi_av_lookup: copies what fits, and sets `size` to what it takes.
    bool copy_out(const Name& name, void* buffer, std::size_t& size) const;
    // In place of an fi_info's address.
    void store(const Name& name, void*& field, std::size_t& size) const;

private:
    std::uint32_t format_;
};

// As resolve_host(). With no service, `node` may also be an address as fi_av_straddr spells it.
Address resolve_address(const char* node, const char* service, Family family, bool numeric_only);

}  // namespace srd::api
