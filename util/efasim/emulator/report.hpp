// The lines that the emulator writes on standard error. Each names its host and process.
#pragma once

#include "base/text.hpp"
#include "host/config.hpp"

namespace efasim {

// What a device would answer with silence or a bare number.
enum class Misuse {
    local_buffer,
    remote_buffer,
    freed_buffer,
    changed_buffer,
    length,
    address_handle,
    descriptor,
    overrun,
    after_fork,
};
// Causes that lie with the launch, and not with the program.
enum class Advice { interface, timeout, locked_memory };

// These want the emulator's lock. They soon fall silent about what keeps happening.
void report_line(Misuse kind, const std::string& line);
void report_line(Advice kind, const std::string& line);

// The parts name the call, the object and the rule.
template <class... Parts>
void report(Misuse kind, const Parts&... parts) {
    report_line(kind, srd::concat(parts...));
}
template <class... Parts>
void advise(Advice kind, const Parts&... parts) {
    report_line(kind, srd::concat(parts...));
}

// For what a device could not have met, and has no status for. It needs no memory.
[[noreturn]] void give_up(const std::exception& error);
// For what cannot be undone, and so must not be tried again.
auto or_give_up(auto action) try { return action(); } catch (const std::exception& error) {
    give_up(error);
}

// "queue pair 3 of host 1"
std::string name_of_peer(DeviceId device, std::uint16_t qpn);

}  // namespace efasim
