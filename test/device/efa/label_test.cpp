#include "device/efa/label.hpp"

#include <algorithm>
#include <vector>

#include "support/catch.hpp"

namespace srd::efa {
namespace {

TEST_CASE("a label restores a packet of any size with any words zero", "[label]") {
    constexpr LinkId link{(1U << Label::link_bits) - 1};
    for (std::size_t size = 0; size <= 40; ++size) {
        for (unsigned zeros = 0; zeros < 128; ++zeros) {
            std::vector<std::byte> packet(size);
            for (std::size_t at = 0; at < size; ++at)
                packet[at] = std::byte(zeros >> at / 4 & 1 ? 0 : at + 1);
            std::vector<std::byte> memory(Label::headroom, std::byte{0xff}), sent = packet;
            Label label(link);
            const std::size_t skipped = label.shorten(sent);
            memory.insert(memory.end(), sent.begin() + static_cast<std::ptrdiff_t>(skipped), sent.end());

            const Label received(label.immediate());
            const unsigned whole_words = (1U << std::min<std::size_t>(size / 4, 6)) - 1;
            CAPTURE(size, zeros);
            REQUIRE(skipped == 4U * std::popcount(zeros & whole_words & ~1U));
            REQUIRE(received.link() == link);
            REQUIRE(std::ranges::equal(received.restore(memory).value(), packet));
        }
    }
}

TEST_CASE("a packet that lacks words which its label counts on is refused", "[label][bad input]") {
    const Label sixth_word_left_out(1U << 31);
    std::vector<std::byte> memory(Label::headroom + 19);
    CHECK_FALSE(sixth_word_left_out.restore(memory));
    memory.emplace_back();
    CHECK(sixth_word_left_out.restore(memory).value().size() == 24);
}

}  // namespace
}  // namespace srd::efa
