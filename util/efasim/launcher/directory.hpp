#pragma once

#include <filesystem>

#include "base/descriptor.hpp"

namespace efasim {

// A launch's files, in TMPDIR. Other users cannot list them, but a command that changes user still knows
// the way. If the launcher is killed, a guardian process ends the command and removes them. If that is killed
// too, the user's next launch removes them.
class LaunchDirectory {
public:
    LaunchDirectory();
    LaunchDirectory(const LaunchDirectory&) = delete;
    ~LaunchDirectory();

    const std::filesystem::path& root() const { return root_; }
    // For the command's process, before its exec.
    void guard_this_process() const;

private:
    [[noreturn]] void guard(const srd::Descriptor& launcher);

    std::filesystem::path outer_, root_;
    srd::Descriptor lock_;      // held while the directory is in use
    srd::Descriptor lifeline_;  // the guardian waits for it to close
    pid_t guardian_ = -1;
};

}  // namespace efasim
