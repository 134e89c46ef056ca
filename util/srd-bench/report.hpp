// Results as tables (table.cpp), as JSON (json.cpp) or as a plot (plot.cpp).
#pragma once

#include <rdma/fabric.h>

#include <iosfwd>
#include <span>

#include "compare.hpp"
#include "registration.hpp"

namespace bench {

struct Measurement {
    Job job;
    Result result;
};

// The library that is loaded, which need not be the one that we were built against.
inline std::string libfabric_version() {
    return std::to_string(FI_MAJOR(fi_version())) + "." + std::to_string(FI_MINOR(fi_version()));
}

// What ran where, and how often.
std::string caption_of(const Comparison& comparison);

// A sweep is printed a line at a time, as it goes.
void print_heading(const Measurement& first, const JobPlacement& placement);
void print_line(const Measurement& measurement);
void print_table(const Comparison& comparison);
void print_table(const RegistrationReport& report);

void print_json(std::span<const Measurement> sweep, const JobPlacement& placement);
void print_json(const Comparison& comparison);
void print_json(const RegistrationReport& report);

void write_plot(std::ostream& out, const Comparison& comparison);

}  // namespace bench
