#include "device/efa/label.hpp"

#include <algorithm>
#include <vector>

#include "rdm/wire.hpp"
#include "support/catch.hpp"

namespace srd::efa {
namespace {

TEST_CASE("a label restores a packet of any size with any words as usual", "[label]") {
    constexpr LinkId link{(1U << Label::link_bits) - 1};
    for (std::size_t size = 0; size <= 40; ++size) {
        for (unsigned usual = 0; usual < 64; ++usual) {
            std::vector<std::byte> packet(size);
            for (std::size_t at = 0; at < size; ++at)
                packet[at] = usual >> at / 4 & 1 ? bytes_of(Label::usual_words)[at] : std::byte(at + 1);
            std::vector<std::byte> memory(Label::headroom, std::byte{0xff}), sent = packet;
            Label label(link);
            const std::size_t skipped = label.shorten(sent);
            memory.insert(memory.end(), sent.begin() + static_cast<std::ptrdiff_t>(skipped), sent.end());

            const Label received(label.immediate());
            const unsigned whole_words = size < 8 ? 0 : (1U << size / 4) - 1;
            CAPTURE(size, usual);
            REQUIRE(skipped == 4U * std::popcount(usual & whole_words & ~2U));
            REQUIRE(received.link() == link);
            REQUIRE(std::ranges::equal(received.restore(memory).value(), packet));
        }
    }
}

TEST_CASE("a tagged message's header shrinks to its number and its tag", "[label]") {
    std::array<std::byte, 24> packet{};
    MutableBytes output = packet;
    rdm::wire::Message{.flags = rdm::wire::tagged, .number = 9, .tag = ~0ULL}.write(output);
    CHECK(Label(LinkId{1}).shorten(packet) == 12);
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
