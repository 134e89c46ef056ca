// What the memory tests ask of the process that they run in.
#pragma once

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>

namespace srd::test {

// Whether /proc/self/smaps gives the mapping at `address` this flag.
inline bool has_vm_flag(const void* address, const std::string& flag) {
    const auto wanted = reinterpret_cast<std::uintptr_t>(address);
    std::ifstream smaps("/proc/self/smaps");
    bool inside = false;
    for (std::string line; std::getline(smaps, line);) {
        char* rest = nullptr;
        const std::uintptr_t begin = std::strtoul(line.c_str(), &rest, 16);
        if (*rest == '-') inside = begin <= wanted && wanted < std::strtoul(rest + 1, nullptr, 16);
        if (inside && line.starts_with("VmFlags:")) return line.find(' ' + flag) != std::string::npos;
    }
    return false;
}

enum class Outcome { passed, failed, skipped };

// `check` gives whether it passed, or nothing if it cannot run here. A hang or an exception is a failure.
Outcome in_child(auto check) {
    const pid_t child = ::fork();
    if (child == 0) {
        std::signal(SIGABRT, SIG_DFL);
        ::alarm(30);
        const std::optional<bool> passed = [&]() noexcept { return check(); }();
        ::_exit(static_cast<int>(!passed ? Outcome::skipped : *passed ? Outcome::passed : Outcome::failed));
    }
    int status = 0;
    if (child < 0 || ::waitpid(child, &status, 0) != child || !WIFEXITED(status)) return Outcome::failed;
    return static_cast<Outcome>(WEXITSTATUS(status));
}

}  // namespace srd::test
