#include "api/address_format.hpp"

#include <atomic>

#include "api/compat.hpp"
#include "api/hints.hpp"
#include "api/limits.hpp"
#include "base/error.hpp"
#include "base/log.hpp"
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

AddressFormat::Encoded AddressFormat::encode(const Name& name) const {
    if (is_native()) return name.encode();
    const SocketAddress socket_address(name.first.place());
    Encoded encoded{.size = socket_address.size()};
    std::memcpy(encoded.storage.data(), socket_address.get(), encoded.size);
    return encoded;
}

std::optional<std::size_t> AddressFormat::size_at(const void* address) const {
    if (is_native()) return Name::size_for(*static_cast<const std::byte*>(address));
    if (family() != Family::any) return family() == Family::ipv4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    const auto socket_address = SocketAddress::copy_of(address);
    return socket_address ? std::optional<std::size_t>(socket_address->size()) : std::nullopt;
}

std::optional<Name> AddressFormat::decode(const void* address, std::size_t size) const {
    if (!is_native()) {
        const auto socket_address = SocketAddress::copy_of(address, size);
        if (!socket_address) return std::nullopt;
        const Place place = socket_address->place();
        if (family() != Family::any && family() != family_of(place.gid)) return std::nullopt;
        return address_at(place);
    }
    if (!address || size == 0) return std::nullopt;
    const auto* const start = static_cast<const std::byte*>(address);
    // MPI libraries say only that an insertion has failed.
    if (static std::atomic<bool> told; *start == std::byte{1} && !told.exchange(true))
        log::tell_user(concat("srd: an address has version 1 and we have version ", int{Name::version},
                              "; use the same srd release on both sides"));
    return Name::decode({start, std::min(size, Name::size_for(*start))});
}

std::optional<Name> AddressFormat::decode_given(const void* address, std::size_t size) const {
    const std::optional<Name> decoded = decode(address, size);
    if (address && !decoded)
        refuse(FI_EINVAL, "an address is malformed, of another format, or from another version of srd");
    return decoded ? std::optional(Name(decoded->first, decoded->alternates)) : std::nullopt;
}

bool AddressFormat::copy_out(const Name& name, void* buffer, std::size_t& size) const {
    const Encoded encoded = encode(name);
    const std::size_t room = buffer ? size : 0;
    copy_bytes(static_cast<std::byte*>(buffer), encoded.storage.data(), std::min(room, encoded.size));
    size = encoded.size;
    return room >= encoded.size;
}

void AddressFormat::store(const Name& name, void*& field, std::size_t& size) const {
    const Encoded encoded = encode(name);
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
