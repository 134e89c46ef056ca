// What the substitute's calls ask of the faults that a test has set.
#pragma once

#include <cstdint>

// Each call that does any work begins with this, and under no lock. False if it is to fail.
bool admit_call(const char* name);
std::uint64_t calls_made();

// Whether the copy that is being started is the one to stall.
bool take_stall();
void wait_for_release();
