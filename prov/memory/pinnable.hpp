// A program's memory, with the ways in which a network device may come to know it: as a dma-buf, and else by
// its addresses.
#pragma once

#include <optional>

#include "memory/accelerator.hpp"

namespace srd {

class Pinnable {
public:
    // With no `buffer`, the accelerator is asked for one.
    Pinnable(MutableBytes memory, Accelerator* accelerator, std::optional<DmaBuffer> buffer = {});

    // Null if the device cannot reach such memory. For host memory, it throws when a limit has been reached.
    SharedRegistration pin(Registrar& registrar, Rights rights) const;

private:
    MutableBytes memory_;
    Accelerator* accelerator_;
    Descriptor exported_;
    std::optional<DmaBuffer> buffer_;
};

}  // namespace srd
