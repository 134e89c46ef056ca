// Which messages a receive takes.
#pragma once

#include "rdm/peers.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

// All that a pattern has besides its tag and its peer. Programs use few, and within one shape matching is
// equality, which can be hashed.
struct Shape {
    std::uint64_t ignore = 0;
    bool directed = false;

    bool operator==(const Shape&) const = default;
    std::uint64_t key(std::uint64_t tag, std::uint64_t source) const {
        return ((tag | ignore) * 0xff51afd7ed558ccd) +
               (directed ? source : FI_ADDR_UNSPEC) * 0xc4ceb9fe1a85ec53;
    }
};

struct Pattern {
    std::uint64_t tag;
    std::uint64_t ignore;
    fi_addr_t peer;

    static Pattern of(const Request& receive) { return {receive.tag, receive.ignore, receive.peer}; }

    Shape shape() const { return {ignore, peer != FI_ADDR_UNSPEC}; }
    bool takes(std::uint64_t message_tag, const Peer& from) const {
        return ((tag ^ message_tag) & ~ignore) == 0 && (peer == FI_ADDR_UNSPEC || peer == from.index);
    }
};

// Most matches are at the front of a queue. One that lies deeper than this is looked up.
inline constexpr int short_search = 4;

}  // namespace srd::rdm
