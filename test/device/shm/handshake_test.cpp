#include "device/shm/handshake.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include "support/catch.hpp"

namespace srd::shm {
namespace {

TEST_CASE("a descriptor that comes with an empty greeting is closed", "[shm]") {
    int sockets[2], pipe_ends[2];
    REQUIRE(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    REQUIRE(::pipe2(pipe_ends, O_NONBLOCK) == 0);
    const Descriptor ours(sockets[0]), theirs(sockets[1]), reading(pipe_ends[0]);

    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
    const msghdr message{.msg_control = control, .msg_controllen = sizeof control};
    cmsghdr* rights = new (control) cmsghdr{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &pipe_ends[1], sizeof(int));
    REQUIRE(::sendmsg(theirs.get(), &message, 0) == 0);
    ::close(pipe_ends[1]);

    CHECK_THROWS_AS(receive_greeting(ours), Error);
    char byte = 0;
    CHECK(::read(reading.get(), &byte, 1) == 0);  // the pipe has no writer left
}

}  // namespace
}  // namespace srd::shm
