#include "api/nccl_protocol.hpp"

#include <link.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/log.hpp"
#include "base/per_process.hpp"

namespace srd::api {
namespace {

// NCCL loads a plugin of any name, but that of aws-ofi-nccl's file begins so.
bool is_nccl_plugin_loaded() {
    const auto is_plugin = [](dl_phdr_info* library, std::size_t, void*) -> int {
        return std::strstr(library->dlpi_name, "libnccl-net") != nullptr;
    };
    return ::dl_iterate_phdr(is_plugin, nullptr) != 0;
}

// setenv() may free the array that another thread's getenv() is reading. So the old one stays as it is.
struct ExtendedEnvironment {
    void add(const char* entry) {
        std::vector<char*>& entries = versions.emplace_back();
        for (char** old = environ; old && *old; ++old) entries.push_back(*old);
        entries.insert(entries.end(), {const_cast<char*>(entry), nullptr});
        std::atomic_ref(environ).store(entries.data(), std::memory_order_release);
    }

    std::mutex mutex;
    std::vector<std::vector<char*>> versions;
};

}  // namespace

void keep_nccl_to_simple_protocol() {
    auto& environment = per_process<ExtendedEnvironment>();
    const std::lock_guard lock(environment.mutex);
    if (std::getenv("NCCL_PROTO") || !is_nccl_plugin_loaded()) return;
    environment.add("NCCL_PROTO=simple");
    log::info("NCCL_PROTO is now simple, since blocks of 128 bytes may land in any order");
}

}  // namespace srd::api
