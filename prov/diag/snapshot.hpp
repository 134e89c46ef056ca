// An endpoint at one moment, for fi_ext_srd.h and srd-stat.
#pragma once

#include <rdma/fi_ext_srd.h>

#include <string>
#include <vector>

namespace srd::rdm {

struct Snapshot {
    struct Stat {
        std::string name;
        std::uint64_t value = 0;
    };
    struct Oldest {
        std::uint64_t total = 0;  // of which these are the first
        std::vector<fi_srd_pending> entries;
    };

    std::string address;
    std::uint64_t time_ns = 0;   // by the process's steady clock
    std::uint64_t polls = 0;     // by the program
    std::vector<Stat> counters;  // none, and nothing below, if a thread held its worker for too long
    std::vector<fi_srd_peer> peers;
    std::vector<fi_srd_error_count> errors;
    Oldest pending;
    Oldest unexpected;
};

}  // namespace srd::rdm
