// Jobs of real processes on the public API, with every byte checked. The script `run` gives them a network.
#include <random>

#include "common/command_line.hpp"
#include "job.hpp"
#include "port.hpp"

namespace stress {
namespace {

using std::chrono::milliseconds;

struct Options {
    Plan plan;
    unsigned runs = 1;
    unsigned seconds = 10;
    bool at_once = false;
};

void kill_ranks(const Options& options, Totals& totals) {
    Plan plan = options.plan;
    for (unsigned run = 0; run < options.runs; ++run, ++plan.seed) {
        try {
            std::mt19937_64 random(plan.seed);
            Job job(plan, totals);
            // Many of these fall among the first contacts.
            job.let_run(std::chrono::microseconds(random() % (1000 << random() % 8)));
            job.kill(static_cast<unsigned>(random() % plan.ranks));
            job.finish();
            require(!options.at_once || totals.timeouts == 0, "a death showed only by its timeout");
        } catch (const tool::ExitError& failure) {
            throw tool::ExitError(failure.code(),
                                  "with seed " + std::to_string(plan.seed) + ": " + failure.what());
        }
    }
    std::cout << options.runs << " ranks killed\n";
}

// The first three ranks never end, so that what they keep of the others adds up. Two of them share memory.
void soak(Options options, Totals& totals) {
    constexpr unsigned steady_ranks = 3, samples = 30;
    Plan& plan = options.plan;
    if (plan.ranks <= steady_ranks) throw tool::ExitError(tool::Exit::usage, "a soak needs at least 4 ranks");
    plan.mixed = true;
    std::mt19937_64 random(plan.seed);
    Job job(plan, totals);
    std::array<unsigned, 4> faults{};
    const auto inject_fault = [&] {
        const auto rank = static_cast<unsigned>(steady_ranks + random() % (plan.ranks - steady_ranks));
        const std::size_t kind = std::min<std::size_t>(random() % 32 / 10, 3);
        ++faults[kind];
        if (kind == 0) job.kill(rank);
        if (kind == 1) job.close_abruptly(rank);
        if (kind <= 1) job.restart(rank);
        if (kind == 2) job.suspend(rank, plan.timeout / 10);
        if (kind == 3) job.compute(rank);
    };

    std::vector<std::size_t> resident;
    const Time start = Clock::now();
    const Duration length = std::chrono::seconds(options.seconds);
    while (Clock::now() < start + length) {
        do {
            inject_fault();
            job.let_run(milliseconds(random() % 1000));
        } while (Clock::now() < start + length * (std::ssize(resident) + 1) / samples);
        std::cout << (Clock::now() - start) / 1s << " s, " << totals.operations
                  << " operations; KiB and descriptors:";
        resident.push_back(0);
        for (unsigned rank = 0; rank < steady_ranks; ++rank) {
            resident.back() += job.resident_bytes(rank);
            std::cout << "  " << job.resident_bytes(rank) / 1024 << ' ' << job.descriptors(rank);
        }
        std::cout << std::endl;
    }
    job.finish();
    std::cout << faults[0] << " kills, " << faults[1] << " closes, " << faults[2] << " stops, " << faults[3]
              << " computations\n";

    // Pools and heaps take a minute or two to reach their working size.
    if (options.seconds < 300) return void(std::cout << "too short to judge the memory\n");
    const auto third = (std::ssize(resident) + 2) / 3;
    const std::size_t early = *std::max_element(resident.begin(), resident.begin() + third);
    const std::size_t late = *std::max_element(resident.end() - third, resident.end());
    require(late <= early + early / 10, "memory grew by over a tenth from the first third to the last");
}

void print(const Totals& totals) {
    std::cout << totals.operations << " operations, " << totals.bytes << " bytes checked and none wrong\n"
              << totals.errors << " errors on dead ranks, " << totals.timeouts
              << " by timeout; the slowest took " << totals.slowest_error.load() / 1ms << " ms\n";
}

void run(int argc, char** argv) {
    Options options;
    Plan& plan = options.plan;
    unsigned timeout = 10'000, pause = 0;
    tool::CommandLine line("srd-stress", "Checked traffic between all pairs of ranks, under faults.", "");
    line.require_subcommand(1)->fallthrough();
    line.add_option("--ranks", plan.ranks, "Processes")->transform(tool::number(2, max_ranks));
    line.add_option("--seed", plan.seed, "Of the sizes, the bytes and the faults");
    line.add_option("--timeout-ms", timeout, "Sets FI_SRD_TIMEOUT_MS")->transform(tool::number(100, 600'000));
    line.add_option("--pause-ms", pause, "From one round of a pair to the next")
        ->transform(tool::number(0, 10'000));
    line.add_option("--hosts", plan.hosts, "Rank N enters the network namespace of this name followed by N");
    auto* exchange = line.add_subcommand("all-to-all", "No faults");
    exchange->add_option("--rounds", plan.rounds, "Between each pair")
        ->required()
        ->transform(tool::number(1, 1'000'000'000));
    auto* kill = line.add_subcommand("kill", "Each run kills a random rank at a random moment");
    kill->add_option("--runs", options.runs, "Jobs, one after another")
        ->transform(tool::number(1, 1'000'000));
    kill->add_flag("--at-once", options.at_once, "No death may take a timeout to show");
    auto* compute = line.add_subcommand("compute", "A rank makes no call for three timeouts");
    line.add_subcommand("soak", "Ranks on both devices are killed, closed, restarted, stopped and kept busy")
        ->add_option("--seconds", options.seconds, "From 300 on, memory must stay flat")
        ->transform(tool::number(1, 1'000'000));
    if (!line.read(argc, argv)) return;
    plan.timeout = milliseconds(timeout);
    plan.pause = milliseconds(pause);
    setenv("FI_SRD_TIMEOUT_MS", std::to_string(timeout).c_str(), 1);

    Port::preload();
    const auto totals = make_shared_with_children<Totals>();
    if (*exchange || *compute) {
        Job job(plan, *totals);
        if (*compute) job.compute(0);
        job.finish();
    } else if (*kill) {
        kill_ranks(options, *totals);
    } else {
        soak(options, *totals);
    }
    print(*totals);
}

}  // namespace
}  // namespace stress

int main(int argc, char** argv) {
    return tool::run_program("srd-stress", [&] { stress::run(argc, argv); });
}
