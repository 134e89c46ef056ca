// What the tests of faults, hardships and hosts share.
#pragma once

#include <unistd.h>

#include <cstring>

#include "harness/harness.hpp"

inline bool peer_left(const Completion& entry) {
    UNSCOPED_INFO(entry);
    return entry.prov_errno == FI_SRD_STATUS_NO_DESTINATION || entry.prov_errno == FI_SRD_STATUS_REMOTE_ABORT;
}

inline void require_system(long result, const char* call, Where where = {}) {
    if (result < 0) fail(std::string(call) + ": " + strerror(errno), where);
}

inline bool allowed(const std::function<void()>& action) {
    return reap(spawn([&] {
               close(STDERR_FILENO);
               action();
           })) == 0;
}

// Messages of each way of travelling, to a peer and from it. Both sides make one, and finish it.
class Exchange {
public:
    Exchange(Node& node, fi_addr_t peer, size_t count = 12) : node_(node) {
        for (size_t i = 0; i < count; ++i) {
            const size_t size = std::array{small, large, medium}[i % 3];
            node.receive(in_.emplace_back(size), 0, peer);
            node.send(out_.emplace_back(pattern(size, i)), peer);
        }
    }

    bool finish(Where where = {}) {
        for (Buffer& buffer : in_) node_.done(&buffer, where);
        for (Buffer& buffer : out_) node_.done(&buffer, where);
        return in_ == out_;
    }

private:
    Node& node_;
    std::deque<Buffer> in_, out_;
};

// Messages both ways, then RMA. `meanwhile` runs when the messages have been posted here.
inline void check_traffic(
    Node& node, Process& peer, fi_addr_t address, const std::function<void()>& meanwhile = [] {}) {
    peer.start([](Child& child) { return Exchange(child.node, child.parent).finish(); });
    Exchange exchange(node, address);
    meanwhile();
    CHECK(exchange.finish());
    CHECK(peer.finish());

    Buffer out = pattern(large, 5), in(large);
    node.write(out, peer.memory(address));
    node.done(&out);
    node.read(in, peer.memory(address));
    node.done(&in);
    CHECK(in == out);
}

inline void check_device(const Node& node, bool shared_memory) {
    CHECK((node.stat("shm_packets_sent") > 0) == shared_memory);
    CHECK((node.stat(packets_sent()) > 0) != shared_memory);
}
