#pragma once

#include <csignal>
#include <cstdlib>
#include <filesystem>

namespace tool {

// For the start of a program that links libfabric.
inline void use_libfabric() {
    // The provider that was built or installed with us, unless the user names a place.
    std::error_code ignored;
    const auto here = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
    for (const char* way : {"../../prov", SRD_LIBDIR_FROM_BINDIR "/libfabric"}) {
        const auto folder = (here / way).lexically_normal();
        if (exists(folder / "libsrd-fi.so", ignored)) setenv("FI_PROVIDER_PATH", folder.c_str(), 0);
    }

    // Where libfabric links PSM, that has by now installed handlers which turn a signal into a
    // backtrace file and an ordinary exit.
    for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) std::signal(signal, SIG_DFL);
}

}  // namespace tool
