// srd-bench: measures any libfabric provider through the public API. See docs/srd-bench.md.
#include <sys/resource.h>

#include <csignal>
#include <sstream>

#include "common/use_libfabric.hpp"
#include "options.hpp"
#include "output_file.hpp"
#include "progress.hpp"
#include "report.hpp"

namespace bench {
namespace {

void prepare_process() {
    tool::use_libfabric();
    unsetenv("FI_PROVIDER");        // it would hide the providers that the command line names
    std::signal(SIGCHLD, SIG_DFL);  // if ignored, it would hide how workers ended

    // Idle peers take a few descriptors each.
    rlimit files{};
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

void run_sweep(const Options& options) {
    const Testbed testbed(options.placement);
    std::vector<Measurement> sweep;
    Progress progress(options.progress, options.sizes.size());
    for (const std::uint64_t size : options.sizes) {
        progress.begin_step(format_size(size));
        Job job = options.job;
        job.size = size;
        sweep.push_back({job, testbed.run({options.provider}, job)});
        progress.erase();
        if (options.json) continue;
        if (sweep.size() == 1) print_heading(sweep.front(), options.placement);
        print_line(sweep.back());
    }
    if (options.json) print_json(sweep, options.placement);
}

void run_comparison(const Options& options) {
    const std::optional<OutputFile> plot =
        options.plot.empty() ? std::nullopt : std::optional(OutputFile(options.plot));
    const Comparison comparison = compare(options.plan, options.placement, options.progress);
    if (options.json)
        print_json(comparison);
    else
        print_table(comparison);
    if (const auto failure = comparison.failure()) throw ExitError(*failure);
    if (!plot) return;
    std::ostringstream drawing;
    write_plot(drawing, comparison);
    tool::flush_output();
    plot->replace_with(drawing.str());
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

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
    return tool::run_program("srd-bench", [&] {
        if (const auto options = bench::parse_options(argc, argv)) bench::run(*options);
    });
}
