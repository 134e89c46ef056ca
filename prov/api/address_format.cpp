#include "api/address_format.hpp"

#include "api/compat.hpp"
#include "base/error.hpp"
#include "device/socket_address.hpp"

namespace srd::api {

AddressFormat::AddressFormat(std::uint32_t format) : format_(format) {
    if (format > FI_SOCKADDR_IN6 && format != compat::sockaddr_ip)
        refuse(FI_EINVAL, "address format ", format, " is not supported");
}

bool AddressFormat::is_native() const { return format_ == FI_FORMAT_UNSPEC; }

Family AddressFormat::family() const {
    return format_ == FI_SOCKADDR_IN ? Family::ipv4 : format_ == FI_SOCKADDR_IN6 ? Family::ipv6 : Family::any;
}

AddressFormat::Encoded AddressFormat::encode(const Address& address) const {
    const SocketAddress socket_address(address.place());
    Encoded encoded{{}, is_native() ? sizeof address : socket_address.size()};
    std::memcpy(encoded.storage.data(),
                is_native() ? static_cast<const void*>(&address) : socket_address.get(), encoded.size);
    return encoded;
}

std::optional<Address> AddressFormat::decode(const void* address, std::size_t size) const {
    if (!is_native()) {
        const auto socket_address = SocketAddress::copy_of(address, size);
        if (!socket_address) return std::nullopt;
        const Place place = socket_address->place();
        if (family() != Family::any && family() != family_of(place.gid)) return std::nullopt;
        return address_at(place);
    }
    if (!address) return std::nullopt;
    Bytes bytes(static_cast<const std::byte*>(address), std::min(size, sizeof(Address)));
    const std::optional<Address> decoded = take<Address>(bytes);
    return decoded && decoded->well_formed() ? decoded : std::nullopt;
}

std::optional<Address> AddressFormat::decode_given(const void* address, std::size_t size) const {
    const std::optional<Address> decoded = decode(address, size);
    if (address && !decoded)
        refuse(FI_EINVAL, "an address is malformed, of another format, or from another version of srd");
    return decoded;
}

bool AddressFormat::copy_out(const Address& address, void* buffer, std::size_t& size) const {
    const Encoded encoded = encode(address);
    const std::size_t room = buffer ? size : 0;
    copy_bytes(static_cast<std::byte*>(buffer), encoded.storage.data(), std::min(room, encoded.size));
    size = encoded.size;
    return room >= encoded.size;
}

}  // namespace srd::api
