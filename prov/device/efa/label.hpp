// A packet with no EfaHeader has a label as its send's immediate. That names the link, and says which of the
// packet's first words were zero and have been left out, so that small messages fit the bytes that go inline.
#pragma once

#include "device/efa/wire.hpp"

namespace srd::efa {

class Label {
    using Word = std::uint32_t;
    static constexpr unsigned optional_words = 5;  // those after the first, so that no send is empty

public:
    static constexpr unsigned link_bits = 32 - optional_words;
    // What restore() needs before a packet.
    static constexpr std::size_t headroom = optional_words * sizeof(Word);

    explicit Label(std::uint32_t immediate) : bits_(immediate) {}
    explicit Label(LinkId link) : bits_(static_cast<std::uint32_t>(link) % (1U << link_bits)) {}

    std::uint32_t immediate() const { return bits_; }
    LinkId link() const { return LinkId{bits_ % (1U << link_bits)}; }

    // Moves the words that stay towards the payload, and gives how many bytes later the packet then starts.
    std::size_t shorten(MutableBytes packet) {
        const std::size_t words = std::min<std::size_t>(packet.size() / sizeof(Word), optional_words + 1);
        std::size_t gap = 0;
        for (std::size_t index = words; index-- > 0;) {
            std::byte* const place = packet.data() + index * sizeof(Word);
            Word word;
            std::memcpy(&word, place, sizeof word);
            if (word != 0 || index == 0) {
                std::memcpy(place + gap, &word, sizeof word);
            } else {
                bits_ |= 1U << (link_bits + index - 1);
                gap += sizeof word;
            }
        }
        return gap;
    }

    // `memory` is the headroom and then what arrived. Nothing if that is too short for this label.
    std::optional<Bytes> restore(MutableBytes memory) const {
        const unsigned omitted = bits_ >> link_bits << 1;
        const MutableBytes packet = memory.subspan(headroom - std::popcount(omitted) * sizeof(Word));
        Bytes input = memory.subspan(headroom);
        MutableBytes output = packet;
        for (unsigned rest = omitted; rest != 0; rest >>= 1) {
            const std::optional<Word> word = rest & 1 ? Word{} : take<Word>(input);
            if (!word) return std::nullopt;
            put(output, *word);
        }
        return packet;
    }

private:
    std::uint32_t bits_;
};

}  // namespace srd::efa
