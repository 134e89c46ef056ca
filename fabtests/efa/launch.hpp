// Lets each test choose its own emulated host. The variable EFASIM names the launcher.
#pragma once

#include "harness/harness.hpp"

using Words = std::vector<std::string>;

inline const Options device_rma{.mr_mode = basic_mr_mode};

// Upstream's FI_OPT_EFA_* options.
enum EfaOption {
    emulated_read = 1 - (0xefa << 16),
    emulated_write,
    emulated_atomics,
    sends_in_order = emulated_read + 4,
    writes_in_order
};

// Runs the current test case again in a fresh process, behind `prefix`, and checks that it passes. True only
// in that process, and there only for the same prefix, so that GENERATE can choose it.
bool rerun_behind(const Words& prefix);

// The same, under efasim with these options.
bool in_launch(const Words& options = {});

// Of the rdma-core in use.
int library_release();
inline bool library_has_write() { return library_release() >= 46; }

// Whether the kernel names physical pages to us, which the registration cache needs.
bool can_cache();

// A node in a launch of its own.
Process other_host(const Options& options = {}, const Words& launch_options = {});
