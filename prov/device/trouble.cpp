#include "device/trouble.hpp"

#include <cstdio>
#include <utility>

namespace srd {

const char* describe(Trouble trouble, const Gid& gid) {
    switch (trouble) {
    case Trouble::none: break;
    case Trouble::silent: return "no answer";
    case Trouble::no_interface:
        return is_ipv4(gid) ? "we use no IPv4 address" : "we use no such IPv6 address";
    case Trouble::no_route: return "no route";
    case Trouble::no_host: return "no host has that address";
    case Trouble::refused:
    case Trouble::not_listening: return "a firewall or a closed port refuses";
    case Trouble::another_endpoint: return "another endpoint is there";
    case Trouble::own_address: return "this host has that address too";
    case Trouble::local_firewall: return "this host's firewall blocks it";
    case Trouble::remote_firewall: return "a firewall on the way prohibits it";
    case Trouble::no_buffers: return "a queue or the neighbour table is full";
    }
    return "it answers";
}

PeerText text_of(const Name& peer, const Troubles& troubles) {
    PeerText text{};
    const auto append = [&](const char* part) {
        const std::size_t used = std::strlen(text.data());
        std::snprintf(text.data() + used, text.size() - used, "%s", part);
    };
    append(text_of(peer.first.place()).data());
    const char* separator = "; tried ";
    const auto addresses = peer.addresses();
    for (std::size_t index = 0; index < addresses.size(); ++index) {
        const Gid& gid = addresses[index];
        if (troubles[index] == Trouble::none) continue;
        append(std::exchange(separator, "; "));
        append(text_of(gid).data());
        append(": ");
        append(peer.first.transport == Transport::efa ? "it is on EFA, and we are not"
                                                      : describe(troubles[index], gid));
    }
    return text;
}

}  // namespace srd
