#include "launch.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>

namespace {

constexpr const char* rerun_variable = "SRD_TEST_RERUN";
constexpr const char* server_test = "serve as another host";

Words launcher(Words options) {
    const char* efasim = getenv("EFASIM");
    if (!efasim) fail("EFASIM must be the path of efasim");
    options.insert(options.begin(), efasim);
    options.emplace_back("--");
    return options;
}

Words command_for(Words prefix, const std::string& test) {
    prefix.push_back(std::filesystem::read_symlink("/proc/self/exe"));
    std::string& escaped = prefix.emplace_back();
    for (const char letter : test) escaped += letter == ',' ? "\\," : std::string(1, letter);
    return prefix;
}

}  // namespace

bool rerun_behind(const Words& prefix) {
    std::string label = "behind";
    for (const std::string& word : prefix) label += ' ' + word;
    if (const char* running = getenv(rerun_variable)) return running == label;

    std::string output;
    int status = 0;
    {
        const CapturedStderr captured;
        const Words command = command_for(prefix, Catch::getResultCapture().getCurrentTestName());
        status = reap(spawn([&] {
            dup2(STDERR_FILENO, STDOUT_FILENO);
            setenv(rerun_variable, label.c_str(), 1);
            execute(command);
        }));
        output = captured.text();
    }
    INFO(label << '\n' << output);
    // Catch words it differently when nothing was asserted. A test must skip before it is run again.
    const bool passed = status == 0 && contains(output, "All tests passed");
    CHECK(passed);
    return false;
}

bool in_launch(const Words& options) {
    const Setting device("FI_SRD_DEVICE", "efa");
    return rerun_behind(launcher(options));
}

int library_release() {
    void* library = dlopen("libefa.so.1", RTLD_NOW);
    link_map* details = nullptr;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &details) != 0) fail("cannot load libefa");
    // Such as libefa.so.1.2.44.0.
    const std::string release = std::filesystem::canonical(details->l_name).stem().extension();
    return std::stoi(release.substr(1));
}

bool can_cache() {
    uint64_t entry = 0;
    const auto page = reinterpret_cast<uintptr_t>(&entry) / getpagesize();
    const int pages = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    const bool found = pread(pages, &entry, sizeof entry, static_cast<off_t>(page * sizeof entry)) > 0;
    close(pages);
    return found && entry % (1ULL << 55) != 0;
}

Process other_host(const Options& options, const Words& launch_options) {
    return {options, command_for(launcher(launch_options), server_test)};
}

TEST_CASE(server_test, "[.]") { Process::serve_parent(); }
