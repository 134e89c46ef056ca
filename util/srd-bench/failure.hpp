// How a run goes wrong: one exception, whose status is also the program's exit code.
#pragma once

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace bench {

enum class Status : std::uint32_t { ok = 0, failed = 1, usage = 2, unavailable = 3, corrupt = 4 };

class Failure : public std::runtime_error {
public:
    Failure(Status status, const std::string& reason) : runtime_error(one_line(reason)), status_(status) {}
    Status status() const { return status_; }

    // Reasons quote users, tools and remote partners, none of whom may steer the terminal.
    static std::string one_line(std::string text) {
        for (char& c : text)
            if (c < ' ' || c > '~') c = ' ';
        return text.erase(text.find_last_not_of(' ') + 1);
    }

private:
    Status status_;
};

// Passes on the result of a system call, unless that failed.
template <typename Value>
Value or_fail(Value value, const char* action, Status status = Status::failed) {
    if (value >= 0) return value;
    const char* cause = std::strerror(errno);
    throw Failure(status, std::string("cannot ") + action + ": " + cause);
}

}  // namespace bench
