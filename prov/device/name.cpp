#include "device/name.hpp"

#include <algorithm>

#include "device/socket_address.hpp"

namespace srd {
namespace {

constexpr std::uint8_t scalable_mark = 0x80;

struct NameHead {
    std::uint8_t version;
    // 0 on EFA. Otherwise a bit for each address, which is set for IPv6, and then a 1.
    std::uint8_t families;
    std::uint16_t qpn;
    std::uint32_t qkey;
};

std::size_t packed_size(bool ipv6) { return ipv6 ? sizeof(Gid) : sizeof(in_addr); }

// False if there is no room.
bool pack_gid(MutableBytes& room, const Gid& gid) {
    const Bytes packed = bytes_of(gid).last(packed_size(!is_ipv4(gid)));
    if (packed.size() > room.size()) return false;
    put_bytes(room, packed);
    return true;
}

std::optional<Gid> unpack_gid(Bytes& packed, bool ipv6) {
    const std::size_t size = packed_size(ipv6);
    if (size > packed.size()) return std::nullopt;
    Gid gid = ipv4_any;
    std::memcpy(gid.data() + gid.size() - size, packed.data(), size);
    packed = packed.subspan(size);
    return gid;
}

bool decode_addresses(Name& name, unsigned families, Bytes packed) {
    for (bool first = true; families > 1; families >>= 1, first = false) {
        const std::optional<Gid> gid = unpack_gid(packed, families & 1);
        if (!gid) return false;
        first ? void(name.first.gid = *gid) : name.add_address(*gid);
    }
    return true;
}

}  // namespace

bool Alternates::add(const Gid& gid) {
    MutableBytes room = std::as_writable_bytes(std::span(bytes_));
    for (const Gid& earlier : list()) pack_gid(room, earlier);
    if (count_ >= capacity || !pack_gid(room, gid)) return false;
    if (!is_ipv4(gid)) ipv6_ = static_cast<std::uint8_t>(ipv6_ | 1U << count_);
    ++count_;
    return true;
}

InlineVector<Gid, Alternates::capacity> Alternates::list() const {
    InlineVector<Gid, capacity> gids;
    Bytes packed = bytes_of(bytes_);
    for (std::size_t index = 0; index < std::min<std::size_t>(count_, capacity); ++index) {
        if (const std::optional<Gid> gid = unpack_gid(packed, ipv6_ >> index & 1)) gids.push_back(*gid);
    }
    return gids;
}

void Name::add_address(const Gid& gid) {
    std::size_t size = sizeof(NameHead) + packed_size(!is_ipv4(gid));
    for (const Gid& earlier : addresses()) size += packed_size(!is_ipv4(earlier));
    if (size <= usual_size) alternates.add(gid);
}

InlineVector<Gid, Name::max_addresses> Name::addresses() const {
    InlineVector<Gid, max_addresses> gids;
    gids.push_back(first.gid);
    for (const Gid& gid : alternates.list()) gids.push_back(gid);
    return gids;
}

bool Name::complete() const {
    const auto is_no_hosts = [](const Gid& gid) { return is_unspecified(gid) || is_multicast(gid); };
    return first.complete() && std::ranges::none_of(alternates.list(), is_no_hosts);
}

Name::Encoded Name::encode() const {
    // Contexts that were guessed from a port are no part of the name.
    const bool scalable = contexts > 1 && first.qkey != Address::any_qkey;
    Encoded encoded{.size = scalable ? scalable_size : usual_size};
    NameHead head{static_cast<std::uint8_t>(scalable ? version | scalable_mark : version), 0, first.qpn,
                  first.qkey};
    MutableBytes room = MutableBytes(encoded.storage).first(encoded.size).subspan(sizeof head);
    if (scalable) {
        put(room, contexts);
        put(room, receivers);
        for (const std::uint16_t qpn : std::span(further).first(contexts - 1)) put(room, qpn);
    }
    if (first.transport == Transport::efa) {
        put(room, first.gid);
        put(room, first.host);
    } else {
        unsigned families = 0, count = 0;
        for (const Gid& gid : addresses()) {
            if (pack_gid(room, gid)) families |= unsigned{!is_ipv4(gid)} << count++;
        }
        head.families = static_cast<std::uint8_t>(families | 1U << count);
    }
    std::memcpy(encoded.storage.data(), &head, sizeof head);
    return encoded;
}

std::size_t Name::size_for(std::byte start) {
    const auto number = std::to_integer<std::uint8_t>(start);
    return number == 1 ? sizeof(Address) : number == (version | scalable_mark) ? scalable_size : usual_size;
}

std::optional<Name> Name::decode(Bytes bytes) {
    if (bytes.empty() || bytes.size() < size_for(bytes[0])) return std::nullopt;
    bytes = bytes.first(size_for(bytes[0]));
    const NameHead head = take<NameHead>(bytes).value_or(NameHead{});
    if ((head.version & ~scalable_mark) != version || head.families == 1) return std::nullopt;
    Name name(Address{.qpn = head.qpn, .qkey = head.qkey});
    if (head.version & scalable_mark) {
        const std::uint8_t count = take<std::uint8_t>(bytes).value_or(0);
        name.receivers = take<std::uint8_t>(bytes).value_or(0);
        if (count < 1 || count > max_contexts || name.receivers > count) return std::nullopt;
        while (name.contexts < count) name.add_context(take<std::uint16_t>(bytes).value_or(0));
    }
    if (head.families != 0)
        return decode_addresses(name, head.families, bytes) ? std::optional(name) : std::nullopt;
    name.first.transport = Transport::efa;
    name.first.gid = take<Gid>(bytes).value_or(Gid{});
    name.first.host = take<std::uint64_t>(bytes).value_or(0);
    return name;
}

}  // namespace srd
