// Keeps a run that has checked nothing from passing, and prints skipped cases as `tally` in
// util/lib/common.sh reads them.
#define CATCH_CONFIG_EXTERNAL_INTERFACES
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>

#include "support/catch.hpp"

namespace srd::test {
namespace {

std::map<std::string, std::set<std::string>> reasons_by_case;

#ifdef SRD_CATCH2_V3
using Listener = Catch::EventListenerBase;
#else
using Listener = Catch::TestEventListenerBase;
#endif

struct SkipListener : Listener {
    using Listener::Listener;

    void testRunEnded(const Catch::TestRunStats& run) override {
        for (const auto& [name, reasons] : reasons_by_case)
            for (const std::string& reason : reasons)
                std::printf("Skipped \"%s\": %s\n", name.c_str(), reason.c_str());
        const Catch::Counts& cases = run.totals.testCases;
        if (cases.total() == 0) {
            std::puts("No test case was selected");
            std::exit(EXIT_FAILURE);
        }
        if (cases.failed == 0 && cases.total() == reasons_by_case.size()) std::exit(all_skipped);
    }
};

CATCH_REGISTER_LISTENER(SkipListener)

}  // namespace

void note_skip(std::string_view reason) {
    reasons_by_case[Catch::getResultCapture().getCurrentTestName()].emplace(reason);
}

}  // namespace srd::test
