// srd-fuzz --target=NAME [LIBFUZZER OPTION...] [CORPUS...]. libFuzzer ignores options with two dashes.
#include <csignal>
#include <string_view>

#include "fuzz/input.hpp"

namespace srd::fuzz {
namespace {

struct Target {
    std::string_view option;
    void (*run)(Input&);
};

constexpr Target targets[] = {
    {"--target=datagrams", datagrams}, {"--target=protocol", protocol},   {"--target=rings", rings},
    {"--target=greetings", greetings}, {"--target=addresses", addresses}, {"--target=settings", settings},
#ifdef SRD_FUZZ_EFA
    {"--target=efa", efa_packets},
#endif
};

const Target* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
    // Where libfabric links PSM, that has taken these, and libFuzzer takes only what is free.
    for (const int signal : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) std::signal(signal, SIG_DFL);
    for (const char* argument : std::span(*arguments, *count))
        for (const Target& target : targets)
            if (target.option == argument) chosen = &target;
    if (chosen) return 0;
    std::fputs("srd-fuzz: give one of", stderr);
    for (const Target& target : targets) std::fprintf(stderr, " %s", target.option.data());
    std::fputs("\n", stderr);
    std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    run_input(chosen->run, std::as_bytes(std::span(data, size)));
    return 0;
}

// Or UBSan would report a fault and carry on.
extern "C" const char* __ubsan_default_options() { return "halt_on_error=1:print_stacktrace=1"; }  // NOLINT

}  // namespace srd::fuzz
