// Gives each host of a launch a name of its own, which resolves to a loopback address. MPI and NCCL tell
// hosts apart by name, and would pass the device by between processes that had the same one.
#include <netdb.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdio>

#include "hook.hpp"
#include "host/names.hpp"

namespace efasim {
namespace {

// What to look up in place of a name.
class HostAddress {
public:
    explicit HostAddress(const char* name) : text_(name) {
        if (is_null(name) || !std::string_view(name).starts_with(host_prefix)) return;
        const auto host = host_number(name);
        if (!host || *host >= number_in(hosts_variable)) return;
        std::snprintf(address_, sizeof address_, "127.1.%u.1", *host);
        text_ = address_;
    }
    const char* c_str() const { return text_; }

private:
    const char* text_;
    char address_[24]{};
};

// False if the launch has one host, which keeps the machine's name.
bool write_host_name(char* name, std::size_t size, int& result) {
    if (number_in(hosts_variable) == 0) return false;
    const int length = std::snprintf(name, size, "%s%u", host_prefix.data(), number_in(host_variable));
    result = static_cast<std::size_t>(length) < size ? 0 : fail_with(ENAMETOOLONG);
    return true;
}

}  // namespace
}  // namespace efasim

HOOK int gethostname(char* name, size_t size) noexcept {
    int result = 0;
    return efasim::write_host_name(name, size, result) ? result : NEXT(gethostname)(name, size);
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): glibc's name
HOOK int __gethostname_chk(char* name, size_t size, size_t room) noexcept {
    return size > room ? NEXT(__gethostname_chk)(name, size, room) : gethostname(name, size);
}

HOOK int uname(utsname* system) noexcept {
    int result = NEXT(uname)(system);
    if (result == 0) efasim::write_host_name(system->nodename, sizeof system->nodename, result);
    return result;
}

HOOK int getaddrinfo(const char* name, const char* service, const addrinfo* hints, addrinfo** found) {
    const bool numeric = hints && (hints->ai_flags & AI_NUMERICHOST);
    return NEXT(getaddrinfo)(numeric ? name : efasim::HostAddress(name).c_str(), service, hints, found);
}

HOOK hostent* gethostbyname(const char* name) {
    return NEXT(gethostbyname)(efasim::HostAddress(name).c_str());
}

HOOK int gethostbyname_r(const char* name, hostent* entry, char* buffer, size_t size, hostent** found,
                         int* error) {
    return NEXT(gethostbyname_r)(efasim::HostAddress(name).c_str(), entry, buffer, size, found, error);
}
