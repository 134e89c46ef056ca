#include "api/address_format.hpp"

#include "api/compat.hpp"
#include "api/hints.hpp"
#include "api/limits.hpp"
#include "base/error.hpp"
#include "device/socket_address.hpp"

namespace srd::api {
namespace {

constexpr std::uint8_t long_name_version = 0x80 | Address::current_version;

}  // namespace

AddressFormat::AddressFormat(std::uint32_t format) : format_(format) {
    if (format > FI_SOCKADDR_IN6 && format != compat::sockaddr_ip)
        refuse(FI_EINVAL, "address format ", format, " is not supported");
}

bool AddressFormat::is_native() const { return format_ == FI_FORMAT_UNSPEC; }

Family AddressFormat::family() const {
    return format_ == FI_SOCKADDR_IN ? Family::ipv4 : format_ == FI_SOCKADDR_IN6 ? Family::ipv6 : Family::any;
}

AddressFormat::Encoded AddressFormat::encode(const rdm::Name& name) const {
    const SocketAddress socket_address(name.first.place());
    // Contexts that were guessed from a port are no part of the name.
    const bool is_long = name.contexts > 1 && name.first.qkey != Address::any_qkey;
    rdm::Name marked = name;
    if (is_long) marked.first.version = long_name_version;
    Encoded encoded{{}, !is_native() ? socket_address.size() : is_long ? sizeof name : sizeof(Address)};
    std::memcpy(encoded.storage.data(),
                is_native() ? static_cast<const void*>(&marked) : socket_address.get(), encoded.size);
    return encoded;
}

std::optional<std::size_t> AddressFormat::size_at(const void* address) const {
    if (is_native())
        return *static_cast<const std::uint8_t*>(address) == long_name_version ? sizeof(rdm::Name)
                                                                               : sizeof(Address);
    if (family() != Family::any) return family() == Family::ipv4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    const auto socket_address = SocketAddress::copy_of(address);
    return socket_address ? std::optional<std::size_t>(socket_address->size()) : std::nullopt;
}

std::optional<rdm::Name> AddressFormat::decode(const void* address, std::size_t size) const {
    if (!is_native()) {
        const auto socket_address = SocketAddress::copy_of(address, size);
        if (!socket_address) return std::nullopt;
        const Place place = socket_address->place();
        if (family() != Family::any && family() != family_of(place.gid)) return std::nullopt;
        return address_at(place);
    }
    if (!address || size == 0) return std::nullopt;
    const std::size_t needed = size_at(address).value_or(0);
    if (size < needed) return std::nullopt;
    rdm::Name name;
    std::memcpy(static_cast<void*>(&name), address, needed);
    if (needed == sizeof name) name.first.version = Address::current_version;
    return name.first.well_formed() && (needed < sizeof name || name.complete()) ? std::optional(name)
                                                                                 : std::nullopt;
}

std::optional<Address> AddressFormat::decode_given(const void* address, std::size_t size) const {
    const std::optional<rdm::Name> decoded = decode(address, size);
    if (address && !decoded)
        refuse(FI_EINVAL, "an address is malformed, of another format, or from another version of srd");
    return decoded ? std::optional(decoded->first) : std::nullopt;
}

bool AddressFormat::copy_out(const rdm::Name& name, void* buffer, std::size_t& size) const {
    const Encoded encoded = encode(name);
    const std::size_t room = buffer ? size : 0;
    copy_bytes(static_cast<std::byte*>(buffer), encoded.storage.data(), std::min(room, encoded.size));
    size = encoded.size;
    return room >= encoded.size;
}

void AddressFormat::store(const Address& address, void*& field, std::size_t& size) const {
    const Encoded encoded = encode(address);
    std::free(std::exchange(field, heap_copy(encoded.storage.data(), encoded.size)));
    size = encoded.size;
}

Address resolve_address(const char* node, const char* service, Family family, bool numeric_only) {
    const std::string_view text = node ? node : "";
    const std::size_t scheme_size = text.find("://");
    if (scheme_size == std::string_view::npos)
        return address_at(resolve_host(node, service, family, numeric_only));

    const std::string_view scheme = text.substr(0, scheme_size);
    if (service || !(scheme == provider_name || scheme.starts_with("fi_sockaddr")))
        refuse(FI_EINVAL, text,
               " must be a socket address, such as fi_sockaddr_in://10.0.0.1:5000, with no service");
    std::string_view rest = text.substr(scheme_size + 3);
    rest = rest.substr(0, rest.find_first_of("/?"));
    const bool bracketed = rest.starts_with('[');
    const std::size_t host_end = std::min(rest.find(bracketed ? ']' : ':'), rest.size());
    const std::string host(rest.substr(bracketed, host_end - bracketed));
    const std::size_t colon = rest.find(':', host_end);
    const std::string port(colon == std::string_view::npos ? "" : rest.substr(colon + 1));
    if (scheme == "fi_sockaddr_in6" && family == Family::any) family = Family::ipv6;
    return address_at(resolve_host(host.empty() ? nullptr : host.c_str(),
                                   port.empty() ? nullptr : port.c_str(), family, numeric_only));
}

}  // namespace srd::api
