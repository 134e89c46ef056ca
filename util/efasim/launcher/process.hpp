// What the launcher's processes do to themselves, and know of the machine.
#pragma once

#include <string>
#include <vector>

#include "base/descriptor.hpp"

namespace efasim {

// Exit statuses of our own. The last three are as env(1) has them.
inline constexpr int check_failed = 123, launcher_failed = 125, command_not_runnable = 126,
                     command_not_found = 127;

// Executes the command, unless the device cannot be loaded into it.
[[noreturn]] void become(std::vector<std::string> command);

// For a forked child that works for the launcher. It takes a name and command line of its own, so that a
// signal to every efasim misses it, and lets go of what the launcher inherited.
void become_helper(const char* name);

// So that whoever is at the other end of a pipe sees the command close it.
void release_inherited_files(bool keep_standard_error);

// Passes on how the command ended. Gives the exit status, if this process is still there.
int end_like(int wait_status);

std::pair<srd::Descriptor, srd::Descriptor> socket_pair();

// The same for all processes until the machine restarts.
std::uint64_t boot_hash();

}  // namespace efasim
