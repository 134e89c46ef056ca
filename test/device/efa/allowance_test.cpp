#include "device/efa/allowance.hpp"

#include <deque>

#include "support/catch.hpp"

namespace srd::efa {
namespace {

// Both ends of a link.
struct Writer {
    explicit Writer(WriteRoom& room) : grant(room) {}

    // Asks, and then writes all that it may.
    std::uint32_t write_window() {
        REQUIRE(allowance.ask_if_due());
        const bool granted = grant.renew(allowance.reported());
        allowance.hear(grant.limit(), !granted);
        std::uint32_t count = 0;
        for (; allowance.left(); ++count) {
            allowance.spend();
            allowance.on_ended();
        }
        return count;
    }

    WriteGrant grant;
    WriteAllowance allowance;
};

TEST_CASE("a writer's window doubles to its widest, and its room comes back", "[allowance]") {
    WriteRoom room{16384};
    {
        Writer writer(room);
        for (const std::uint32_t window : {64, 128, 256, 512, 1024, 1024})
            CHECK(writer.write_window() == window);
    }
    CHECK(room.free == room.size);
}

TEST_CASE("idle writers leave room for thousands, and all windows together fit it", "[allowance]") {
    WriteRoom room{16384};
    std::deque<Writer> writers;
    std::uint32_t unread = 0;
    for (std::uint32_t window = 1; window > 0; unread += window) {
        Writer& writer = writers.emplace_back(room);
        for (int round = 0; round < 6; ++round) window = writer.write_window();
    }
    CHECK(unread == room.size);
    CHECK(writers.size() > 2000);
    CHECK(writers.front().write_window() > 0);
    CHECK(writers.back().write_window() > 0);  // of what that has given back
}

TEST_CASE("a request for writes that is repeated or untrue gains nothing", "[allowance][bad input]") {
    WriteRoom room{16384};
    WriteGrant grant(room);
    grant.renew(0);
    const std::uint32_t limit = grant.limit();
    for (const std::uint32_t ended : {0U, limit + 1, UINT32_MAX}) grant.renew(ended);
    CHECK(grant.limit() == limit);
    CHECK(room.free == room.size - limit);
}

}  // namespace
}  // namespace srd::efa
