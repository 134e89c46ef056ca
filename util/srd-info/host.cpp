// What about the host makes srd slow. Each is found by trying where that is possible, since a container's
// filters do not show in the kernel's settings.
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "base/descriptor.hpp"
#include "common/text.hpp"
#include "device/udp/open.hpp"
#include "memory/page_map.hpp"
#include "survey.hpp"

namespace srd::info {
namespace {

using tool::size_text;

std::string first_line(const char* path) {
    std::string line;
    std::getline(std::ifstream(path), line);
    return line;
}

HostCheck check_memlock(const Settings& settings, bool pins) {
    rlimit limit{};
    ::getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY) return {"memlock", "unlimited"};
    const std::string found = size_text(limit.rlim_cur);
    if (!pins) return {"memlock", found + ", which only EFA needs"};
    if (limit.rlim_cur > settings.cache_bytes) return {"memlock", found};
    return {"memlock", found + ", so registering memory may fail",
            "ulimit -l unlimited, or docker run --ulimit memlock=-1"};
}

// Ranks are siblings. A child has no more right to its parent than they have to each other.
bool may_attach() {
    static const int mark = 1;
    std::signal(SIGCHLD, SIG_DFL);  // ignoring it would discard the status
    const pid_t parent = ::getpid(), child = ::fork();
    if (child == 0) {
        int copy = 0;
        const iovec local{&copy, sizeof copy}, remote{const_cast<int*>(&mark), sizeof mark};
        ::_exit(::process_vm_readv(parent, &local, 1, &remote, 1, 0) == sizeof mark ? 0 : 1);
    }
    int status = 0;
    return child > 0 && ::waitpid(child, &status, 0) == child && status == 0;
}

HostCheck check_ptrace() {
    const std::string scope = first_line("/proc/sys/kernel/yama/ptrace_scope");
    const std::string found = scope.empty() ? "no Yama" : "scope " + scope;
    if (may_attach()) return {"ptrace", found + "; cross-memory attach works"};
    return {"ptrace", found + "; cross-memory attach is refused, so large local messages are copied twice",
            scope.empty() || scope == "0" ? "allow process_vm_readv, as with docker run --cap-add SYS_PTRACE"
                                          : "sysctl -w kernel.yama.ptrace_scope=0"};
}

HostCheck check_page_map() try {
    PageMap::with_frames();
    return {"pagemap", "names physical pages, so registrations can be cached"};
} catch (const Error& error) {
    return {"pagemap", concat("registrations are not cached (", error.what(), ')'),
            "have the program register its large buffers once, and pass their descriptors"};
}

HostCheck check_huge_pages() {
    const std::string modes = first_line("/sys/kernel/mm/transparent_hugepage/enabled");
    const std::string mode(parse::split(parse::split(modes, '[').second.value_or(""), ']').first);
    if (mode == "always" || mode == "madvise") return {"huge_pages", "transparent: " + mode};
    return {"huge_pages", "none, so large regions are slower to register and copy",
            "echo madvise >/sys/kernel/mm/transparent_hugepage/enabled"};
}

class InterfaceChecks {
public:
    explicit InterfaceChecks(const std::string& name) : name_(name) {
        name.copy(request_.ifr_name, IFNAMSIZ - 1);
    }

    HostCheck buffers() const {
        const int wanted = udp::socket_use().wanted_buffer;
        const auto granted = [&](int option) {
            int size = wanted;
            socklen_t length = sizeof size;
            ::setsockopt(socket_.get(), SOL_SOCKET, option, &size, length);
            ::getsockopt(socket_.get(), SOL_SOCKET, option, &size, &length);
            return size / 2;  // the kernel doubles it for its own overhead
        };
        const int receiving = granted(SO_RCVBUF), sending = granted(SO_SNDBUF);
        const std::string found = size_text(receiving) + " to receive, " + size_text(sending) + " to send";
        if (std::min(receiving, sending) >= wanted) return {"socket_buffers", found};
        return {"socket_buffers", found + ", which limits what can be in flight",
                concat("sysctl -w net.core.rmem_max=", wanted, " net.core.wmem_max=", wanted)};
    }

    HostCheck mtu() {
        constexpr int jumbo = 8900;  // clouds keep a little of 9000 for their own headers
        const int mtu = ::ioctl(socket_.get(), SIOCGIFMTU, &request_) == 0 ? request_.ifr_mtu : 0;
        const std::string found = concat(mtu, " on ", name_);
        if (mtu >= jumbo) return {"mtu", found};
        return {"mtu", found + ", so large messages take many packets",
                concat("ip link set dev ", tool::shell_word(name_),
                       " mtu 9000, if every host and switch takes jumbo frames")};
    }

    HostCheck offload(const char* check, std::uint32_t command) {
        if (!udp::socket_use().offloads)
            return {check, "the kernel has none for UDP, so each datagram costs a system call",
                    "use Linux 5.0 or later, outside sandboxes such as gVisor"};
        ethtool_value feature{.cmd = command};
        request_.ifr_data = reinterpret_cast<char*>(&feature);
        if (::ioctl(socket_.get(), SIOCETHTOOL, &request_) != 0) return {check, "the kernel has it"};
        if (feature.data != 0) return {check, "on for " + name_};
        return {check, "off for " + name_, concat("ethtool -K ", tool::shell_word(name_), ' ', check, " on")};
    }

private:
    std::string name_;
    Descriptor socket_{::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    ifreq request_{};
};

}  // namespace

std::vector<HostCheck> check_host(const Settings& settings, const std::string& interface) {
    std::vector<HostCheck> checks{check_memlock(settings, interface.empty()), check_ptrace(),
                                  check_huge_pages()};
    if (interface.empty()) {
        checks.push_back(check_page_map());
        return checks;
    }
    InterfaceChecks network(interface);
    checks.insert(checks.end(), {network.buffers(), network.mtu(), network.offload("gso", ETHTOOL_GGSO),
                                 network.offload("gro", ETHTOOL_GGRO)});
    return checks;
}

}  // namespace srd::info
