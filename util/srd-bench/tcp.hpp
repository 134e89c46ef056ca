// The control connection between a client and a server.
#pragma once

#include <string>

#include "control_socket.hpp"
#include "job.hpp"

namespace bench {

class Listener {
public:
    // An empty address means all of them, and port 0 any free one.
    Listener(const std::string& address, std::uint16_t port);

    std::uint16_t port() const;
    ControlSocket accept();

private:
    srd::Descriptor socket_;
};

ControlSocket connect_to(const std::string& host, std::uint16_t port, Seconds patience);

// The name of the interface that holds a connection's own address, or nothing.
std::string interface_of(const ControlSocket& connection);

}  // namespace bench
