// A fault that the user has asked for.
#pragma once

#include <cstdint>
#include <optional>

#include "base/clock.hpp"

namespace efasim {

struct Fault {
    enum class Kind : std::uint8_t {
        status,     // the request does nothing, and ends with `status`
        link_down,  // nothing leaves or reaches the request's device, for `duration`
        removal,    // the request's device is gone for good
    };
    enum Operations : std::uint8_t { sends = 0x1, reads = 0x2, writes = 0x4 };

    Kind kind = Kind::status;
    std::uint8_t status = 0;

    // The requests that it may strike.
    std::uint8_t operations = sends | reads | writes;
    std::optional<unsigned> host, peer;

    // It strikes the Nth of those in each process, counted from 1. With a rate, each from then on may be
    // struck.
    std::uint64_t at = 1;
    double rate = 0;
    bool per_queue_pair = false;  // in place of each process

    std::optional<srd::Duration> duration;
};

}  // namespace efasim
