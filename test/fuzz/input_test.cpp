#include "fuzz/input.hpp"

#include "device/shm/handshake.hpp"
#include "support/catch.hpp"

namespace srd::fuzz {
namespace {

TEST_CASE("a fuzzer's input can listen while an earlier input's listener is still held") {
    std::vector<Descriptor> held;
    const auto listen = [&](Input&) { held.push_back(shm::listen_at(private_address(2).place())); };
    run_input(listen, {});
    CHECK_NOTHROW(run_input(listen, {}));
}

}  // namespace
}  // namespace srd::fuzz
