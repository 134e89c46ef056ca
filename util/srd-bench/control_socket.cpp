#include "control_socket.hpp"

#include <poll.h>
#include <sys/socket.h>

namespace bench {
namespace {

struct FrameHeader {
    Exit code;  // other than ok, the body is a reason
    std::uint32_t length;
};

constexpr std::size_t max_frame = 4096;

}  // namespace

std::pair<ControlSocket, ControlSocket> ControlSocket::pair() {
    int ends[2];
    or_fail(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), "make a socket pair");
    return {ControlSocket(srd::Descriptor(ends[0])), ControlSocket(srd::Descriptor(ends[1]))};
}

bool ControlSocket::readable() const {
    pollfd watch{.fd = fd(), .events = POLLIN};
    return poll(&watch, 1, 0) > 0;
}

void ControlSocket::send_bytes(std::string_view bytes) { send_frame(Exit::ok, bytes); }

void ControlSocket::send_failure(const ExitError& failure) {
    send_frame(failure.code(), std::string_view(failure.what()).substr(0, max_frame));
}

// A partner that has gone is left for the next receive to find, as that may also learn why it went.
void ControlSocket::send_frame(Exit code, std::string_view bytes) {
    const FrameHeader header{code, static_cast<std::uint32_t>(bytes.size())};
    std::string frame(reinterpret_cast<const char*>(&header), sizeof header);
    frame += bytes;
    for (std::string_view rest = frame; !rest.empty();) {
        const ssize_t sent = ::send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return;
        if (sent > 0) rest.remove_prefix(sent);
    }
}

std::string ControlSocket::receive_bytes() {
    FrameHeader header{};
    read_exactly(&header, sizeof header);
    if (header.code > Exit::corrupt || header.length > max_frame) throw not_understood();
    std::string bytes(header.length, '\0');
    read_exactly(bytes.data(), bytes.size());
    if (header.code != Exit::ok) throw ExitError(header.code, bytes);
    return bytes;
}

void ControlSocket::read_exactly(void* buffer, std::size_t length) {
    for (std::size_t done = 0; done < length;) {
        const ssize_t got = recv(fd(), static_cast<char*>(buffer) + done, length - done, 0);
        if (got > 0)
            done += got;
        else if (got == 0 || errno != EINTR)
            throw ExitError(Exit::failed, "the partner has gone");
    }
}

}  // namespace bench
