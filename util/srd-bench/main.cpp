// srd-bench: measures any libfabric provider through the public API. See docs/srd-bench.md.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include "options.hpp"
#include "report.hpp"

namespace bench {
namespace {

// In a build tree, the provider that was built with us.
void find_provider() {
    std::error_code ignored;
    const auto program = std::filesystem::read_symlink("/proc/self/exe", ignored);
    const auto folder = program.parent_path().parent_path().parent_path() / "prov";
    if (exists(folder / "libsrd-fi.so", ignored)) setenv("FI_PROVIDER_PATH", folder.c_str(), 0);
}

void prepare_process() {
    find_provider();
    unsetenv("FI_PROVIDER");  // it would hide the providers that the command line names

    // Where libfabric links PSM, that has by now installed handlers which turn a signal into a
    // backtrace file and an ordinary exit. An ignored SIGCHLD would hide how workers ended.
    for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGCHLD})
        std::signal(signal, SIG_DFL);

    // Idle peers take a few descriptors each.
    rlimit files{};
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

void run_sweep(const Options& options) {
    const Testbed testbed(options.placement);
    std::vector<Measurement> sweep;
    for (const std::uint64_t size : options.sizes) {
        Job job = options.job;
        job.size = size;
        sweep.push_back({job, testbed.run(options.provider, job)});
        if (options.json) continue;
        if (sweep.size() == 1) print_heading(sweep.front(), options.placement);
        print_line(sweep.back());
    }
    if (options.json) print_json(sweep, options.placement);
}

void run_comparison(const Options& options) {
    const Comparison comparison = compare(options.plan, options.placement);
    if (options.json)
        print_json(comparison);
    else
        print_table(comparison);
    if (const auto failure = comparison.failure()) throw Failure(*failure);
}

void run_registration(const Options& options) {
    const RegistrationReport report = measure_registration(options.sizes, options.job.seconds);
    if (options.json)
        print_json(report);
    else
        print_table(report);
}

void run(const Options& options) {
    prepare_process();
    switch (options.command) {
    case Options::Command::measure: return run_sweep(options);
    case Options::Command::compare: return run_comparison(options);
    case Options::Command::registration: return run_registration(options);
    case Options::Command::serve: serve(options.placement);
    }
}

int complain(const std::exception& error, Status status) {
    std::cerr << "srd-bench: " << error.what() << '\n';
    return static_cast<int>(status);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
    using namespace bench;
    try {
        if (const auto options = parse_options(argc, argv)) run(*options);
        if (!std::cout.flush()) throw Failure(Status::failed, "cannot write to standard output");
        return 0;
    } catch (const Failure& failure) {
        return complain(failure, failure.status());
    } catch (const std::exception& error) {
        return complain(error, Status::failed);
    }
}
