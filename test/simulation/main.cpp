#include <malloc.h>

#include "base/parse.hpp"
#include "base/text.hpp"
#include "common/failure.hpp"
#include "simulation/scenarios.hpp"
#include "simulation/trial.hpp"

namespace srd::test {
namespace {

using tool::Exit;

constexpr const char* usage = R"(Usage: srd-simulate check SEEDS             judge a random run for each seed
       srd-simulate replay SEEDS            the same twice, with every event, and compare the two
       srd-simulate measure [NAME [SEEDS]]  run the scenarios whose names start with NAME
SEEDS is a number, or FIRST..LAST.
)";

struct Seeds {
    std::uint64_t first, last;
};

Seeds parse_seeds(std::string_view text) {
    const std::size_t dots = text.find("..");
    const auto first = parse::integer(text.substr(0, dots));
    const auto last = dots == text.npos ? first : parse::integer(text.substr(dots + 2));
    if (!first || !last || *first > *last || *last == UINT64_MAX)
        throw tool::ExitError(Exit::usage, concat('\'', text, "' is neither a number nor FIRST..LAST"));
    return {*first, *last};
}

// Goes on after an objection, and says whether there was none.
bool for_each_seed(Seeds seeds, const std::function<void(std::uint64_t)>& run) {
    bool passed = true;
    for (std::uint64_t seed = seeds.first; seed <= seeds.last; ++seed) {
        try {
            run(seed);
        } catch (const Objection& objection) {
            std::cout << "seed " << seed << ": " << objection.what() << std::endl;
            passed = false;
        }
    }
    return passed;
}

bool check(Seeds seeds) {
    Model::Tally sum;
    std::uint64_t clean = 0;
    const bool passed = for_each_seed(seeds, [&](std::uint64_t seed) {
        const Model::Tally tally = run_trial(seed, false).tally;
        sum.operations += tally.operations;
        sum.failures += tally.failures;
        sum.failed_allocations += tally.failed_allocations;
        sum.resends += tally.resends;
        sum.duplicates += tally.duplicates;
        ++clean;
    });
    std::cout << clean << " of " << seeds.last - seeds.first + 1 << " seeds passed, with " << sum.operations
              << " operations, " << sum.failures << " excused errors, " << sum.failed_allocations
              << " failed allocations, " << sum.resends << " resends and " << sum.duplicates
              << " duplicates\n";
    return passed;
}

bool replay(Seeds seeds) {
    return for_each_seed(seeds, [](std::uint64_t seed) {
        const std::uint64_t trace = run_trial(seed, true).trace;
        if (run_trial(seed, false).trace != trace) throw Objection("a second run sent other datagrams");
    });
}

// Of each figure, prints the worst that any seed gave.
bool measure(const Scenario& scenario, Seeds seeds) {
    std::cout << scenario.name << std::endl;
    std::vector<Figure> worst;
    const bool passed = for_each_seed(seeds, [&](std::uint64_t seed) {
        const std::vector<Figure> figures = scenario.run(seed);
        if (worst.empty()) worst = figures;
        for (std::size_t index = 0; index < figures.size(); ++index) {
            const auto [least, most] = std::minmax(worst[index].value, figures[index].value);
            worst[index].value = worst[index].bound == Figure::Bound::at_least ? least : most;
        }
        for (const Figure& figure : figures) {
            if (!figure.holds()) throw Objection(concat(figure.name, " is ", figure.value));
        }
    });
    for (const Figure& figure : worst)
        std::cout << "    " << figure.name << ": " << figure.value
                  << (figure.bound == Figure::Bound::at_least ? " (at least " : " (at most ") << figure.limit
                  << ")\n";
    return passed;
}

bool measure(std::string_view prefix, Seeds seeds) {
    bool passed = true, found = false;
    std::cout.precision(4);
    for (const Scenario& scenario : scenarios()) {
        if (!std::string_view(scenario.name).starts_with(prefix)) continue;
        found = true;
        passed &= measure(scenario, seeds);
    }
    if (!found) throw tool::ExitError(Exit::usage, concat("no scenario's name starts with '", prefix, '\''));
    return passed;
}

bool run_command(const std::vector<std::string_view>& words) {
    const std::string_view command = words.empty() ? "" : words[0];
    if (command == "check" && words.size() == 2) return check(parse_seeds(words[1]));
    if (command == "replay" && words.size() == 2) return replay(parse_seeds(words[1]));
    if (command == "measure" && words.size() <= 3)
        return measure(words.size() > 1 ? words[1] : "", parse_seeds(words.size() > 2 ? words[2] : "1"));
    (command == "--help" ? std::cout : std::cerr) << usage;
    if (command != "--help") throw tool::ExitError(Exit::usage, "the command is not one of these");
    return true;
}

}  // namespace
}  // namespace srd::test

int main(int argc, char** argv) {
    // Otherwise most of the time goes into faulting the same pages in for each seed.
    mallopt(M_MMAP_THRESHOLD, 32 * srd::MiB);
    mallopt(M_TRIM_THRESHOLD, 1024 * srd::MiB);
    return tool::run_program("srd-simulate", [&] {
        if (!srd::test::run_command({argv + 1, argv + argc}))
            throw tool::ExitError(tool::Exit::failed, "not every run passed");
    });
}
