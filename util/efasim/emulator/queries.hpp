// The commands that only describe a device.
#pragma once

#include "command.hpp"

namespace efasim {

void get_context(const Command& command);
void query_device(const Command& command, unsigned device);
void query_device_extended(const Command& command, unsigned device);
void query_port_speed(const Command& command);
void query_port(const Command& command, bool down);

}  // namespace efasim
