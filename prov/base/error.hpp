// How a refusal travels to the C boundary, which logs the reason and returns the code.
#pragma once

#include <rdma/fi_errno.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "base/text.hpp"

namespace srd {

class Error : public std::runtime_error {
public:
    Error(int code, const std::string& reason) : runtime_error(reason), code_(code) {}

    // A positive FI_E* value.
    int code() const { return code_; }
    // The same call may work later, so this is no reason to settle for less.
    bool is_shortage() const { return code_ == ENOMEM || code_ == EMFILE || code_ == ENFILE; }

private:
    int code_;
};

// By value, so that a caller need not keep its variables in memory for a refusal that seldom comes.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(int code, Parts... reason) {  // NOLINT(*-value-param)
    throw Error(code, concat(reason...));
}

// Which limit a system call has met, if it has.
inline const char* limit_behind(int error) {
    if (error == EMFILE) return "; see ulimit -n";
    return error == ENOMEM ? "; see ulimit -v and vm.max_map_count" : "";
}

// Passes on the result of a system call, or throws its errno.
template <class Result>
Result checked(Result result, const char* what) {
    if (result < 0) {
        const int code = errno;
        refuse(code, what, ": ", std::generic_category().message(code), limit_behind(code));
    }
    return result;
}

}  // namespace srd
