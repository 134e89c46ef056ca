#pragma once

#include <sys/socket.h>

#include "device/shm/queue_pair.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::test {

// A shared-memory connector that claims an address, and holds its socket as a forked child would.
class ForgedConnector {
public:
    ForgedConnector(const Address& own, Node& to) : socket_(shm::connect_to(to.address().place()).socket) {
        const Descriptor bell = create_shared_memory(sizeof(shm::Bell));
        const Descriptor segment = create_shared_memory(sizeof(shm::SharedSegment));
        segment_ = map_shared_memory(segment, sizeof(shm::SharedSegment));
        const Descriptor process = shm::open_pidfd(::getpid());
        std::vector files{bell.get(), segment.get()};
        if (process) files.push_back(process.get());
        const auto hello = Greeter(to.context(), own, "", shm::layout_version)
                               .sign(GreetingKind::hello, to.address(), shm::ShmParameters{.window_table = 1},
                                     bytes_of(address_at(to.address().place())));
        REQUIRE(shm::send_greeting(socket_, {.greeting = hello}, files));
    }

    void confirm() {
        segment().signals[shm::connector].flags = shm::Signals::confirmed;
        REQUIRE(::send(socket_.get(), "", 1, 0) == 1);
    }
    void hang_up() { socket_ = {}; }

    const Descriptor& socket() const { return socket_; }
    shm::SharedSegment& segment() const { return *segment_.as<shm::SharedSegment>(); }

private:
    Descriptor socket_;
    Mapping segment_;
};

}  // namespace srd::test
