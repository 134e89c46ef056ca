#pragma once

#include <sys/types.h>

#include <filesystem>

#include "base/descriptor.hpp"
#include "host/config.hpp"

namespace efasim {

// A temporary directory that describes the devices as sysfs would. A process of its own removes it, so that
// it goes even if the launcher is killed.
class Sysfs {
public:
    explicit Sysfs(const Config& config);

    const std::filesystem::path& root() const { return directory_.path; }

private:
    struct Directory {
        Directory();
        Directory(const Directory&) = delete;
        ~Directory();

        std::filesystem::path path;
        srd::Descriptor lifeline;  // the janitor waits for it to close
        pid_t janitor = -1;
    };

    void add_device(const Config& config, unsigned device) const;

    Directory directory_;
};

}  // namespace efasim
