// A packet with no EfaHeader has a label as its send's immediate. That names the link, and says which of the
// packet's first words were as usual and have been left out, so that small messages fit what goes inline.
#pragma once

#include <array>

#include "device/efa/wire.hpp"

namespace srd::efa {

class Label {
    using Word = std::uint32_t;
    // The second word, which the protocol counts in, always stays. So no send is empty.
    static constexpr unsigned optional_words = 5, kept_word = 1;

public:
    // How a tagged message starts, with no tag and no data.
    static constexpr std::array<Word, optional_words + 1> usual_words{0x100};
    static constexpr unsigned link_bits = 32 - optional_words;
    // What restore() needs before a packet.
    static constexpr std::size_t headroom = optional_words * sizeof(Word);

    explicit Label(std::uint32_t immediate) : bits_(immediate) {}
    explicit Label(LinkId link) : bits_(static_cast<std::uint32_t>(link) % (1U << link_bits)) {}

    std::uint32_t immediate() const { return bits_; }
    LinkId link() const { return LinkId{bits_ % (1U << link_bits)}; }

    // Moves the words that stay towards the payload, and gives how many bytes later the packet then starts.
    std::size_t shorten(MutableBytes packet) {
        const std::size_t words = std::min(packet.size() / sizeof(Word), usual_words.size());
        std::size_t gap = 0;
        for (std::size_t index = words > kept_word ? words : 0; index-- > 0;) {
            std::byte* const place = packet.data() + index * sizeof(Word);
            Word word = 0;
            std::memcpy(&word, place, sizeof word);
            if (word != usual_words[index] || index == kept_word) {
                std::memcpy(place + gap, &word, sizeof word);
            } else {
                bits_ |= bit_of(index);
                gap += sizeof word;
            }
        }
        return gap;
    }

    // `memory` is the headroom and then what arrived. Nothing if that is too short for this label.
    std::optional<Bytes> restore(MutableBytes memory) const {
        std::size_t missing = std::popcount(bits_ >> link_bits);
        const MutableBytes packet = memory.subspan(headroom - missing * sizeof(Word));
        Bytes input = memory.subspan(headroom);
        MutableBytes output = packet;
        for (std::size_t index = 0; missing > 0; ++index) {
            const bool omitted = bits_ & bit_of(index);
            const std::optional<Word> word = omitted ? usual_words[index] : take<Word>(input);
            if (!word) return std::nullopt;
            put(output, *word);
            missing -= omitted;
        }
        return packet;
    }

private:
    static std::uint32_t bit_of(std::size_t word) {
        return word == kept_word ? 0 : 1U << (link_bits + word - (word > kept_word));
    }

    std::uint32_t bits_;
};

}  // namespace srd::efa
