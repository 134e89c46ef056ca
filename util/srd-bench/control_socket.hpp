// The control connection between two processes. It carries addresses, orders and results, never
// anything timed. Calls block: the supervisor's watchdog is what bounds them.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/descriptor.hpp"
#include "failure.hpp"

namespace bench {

static_assert(std::endian::native == std::endian::little, "values travel in memory order");

template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

class ControlSocket {
public:
    explicit ControlSocket(srd::Descriptor socket) : socket_(std::move(socket)) {}
    static std::pair<ControlSocket, ControlSocket> pair();

    int fd() const { return socket_.get(); }
    bool readable() const;

    void send_bytes(std::string_view bytes);
    std::string receive_bytes();

    // Makes the other end's next receive throw `failure`, if that end is still there.
    void send_failure(const ExitError& failure);

    template <Plain T>
    void send(const T& value) {
        send_bytes({reinterpret_cast<const char*>(&value), sizeof value});
    }

    template <Plain T>
    T receive() {
        const std::string bytes = receive_bytes();
        if (bytes.size() != sizeof(T)) throw not_understood();
        T value;
        std::memcpy(&value, bytes.data(), sizeof value);
        return value;
    }

    template <Plain T>
    T exchange(const T& ours) {
        send(ours);
        return receive<T>();
    }

    static ExitError not_understood() { return {Exit::failed, "the partner is not srd-bench " SRD_VERSION}; }

private:
    void send_frame(Exit code, std::string_view bytes);
    void read_exactly(void* buffer, std::size_t length);

    srd::Descriptor socket_;
};

}  // namespace bench
