// Tries, on each EFA device of this host, what srd assumes of one. No packet leaves the host.
#pragma once

#include <vector>

#include "device/efa/discovery.hpp"

namespace srd::info {

struct Assumption {
    enum class Verdict { holds, broken, untried };

    const char* name;
    const char* claim;
    Verdict verdict = Verdict::untried;
    std::string found;  // why it is broken or untried
};

struct DeviceTest {
    efa::DeviceInfo device;
    std::vector<Assumption> assumptions;
};

struct SelfTest {
    std::string kernel;
    std::string instance_type;  // empty if the firmware names none
    std::vector<DeviceTest> devices;
};

// Throws FI_ENODEV if there is no device.
SelfTest run_self_test();

}  // namespace srd::info
