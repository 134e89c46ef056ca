// How a program goes wrong: one exception, one line on standard error, and an exit code.
#pragma once

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <stdexcept>

#include "base/text.hpp"

namespace tool {

using srd::printable;

enum class Exit : std::uint32_t { ok = 0, failed = 1, usage = 2, unavailable = 3, corrupt = 4 };

class ExitError : public std::runtime_error {
public:
    ExitError(Exit code, std::string_view reason) : runtime_error(printable(reason)), code_(code) {}
    Exit code() const { return code_; }

private:
    Exit code_;
};

// Passes on the result of a system call, unless that failed.
template <typename Value>
Value or_fail(Value value, const char* action, Exit code = Exit::failed) {
    if (value >= 0) return value;
    const char* cause = std::strerror(errno);
    throw ExitError(code, std::string("cannot ") + action + ": " + cause);
}

inline void complain(const char* program, std::string_view reason) {
    std::fprintf(stderr, "%s: %s\n", program, printable(reason).c_str());
}

inline void flush_output() {
    if (!std::cout.flush()) throw ExitError(Exit::failed, "cannot write to standard output");
}

// The whole of a main(). A failure with no reason has been reported already.
template <typename Body>
int run_program(const char* program, Body body) try {
    body();
    flush_output();
    return 0;
} catch (const std::exception& error) {
    std::cout.flush();
    if (*error.what()) complain(program, error.what());
    const auto* failure = dynamic_cast<const ExitError*>(&error);
    return static_cast<int>(failure ? failure->code() : Exit::failed);
}

}  // namespace tool
