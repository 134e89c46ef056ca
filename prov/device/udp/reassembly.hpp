// Joins the pieces of datagrams that were too large for their path. Pieces of different tries add up.
#pragma once

#include <map>
#include <vector>

#include "device/udp/wire.hpp"

namespace srd::udp {

class Reassembly {
public:
    static bool well_formed(const Piece& piece, Bytes bytes) {
        const std::size_t offset = piece.index * piece_size;
        return piece.whole_size <= max_datagram_size - sizeof(UdpHeader) && offset < piece.whole_size &&
               bytes.size() == std::min(piece_size, piece.whole_size - offset);
    }

    void forget(Sequence sequence) { partial_.erase(sequence); }

    // Takes a well-formed piece, and gives the whole once it is complete.
    std::vector<std::byte> add(Sequence sequence, const Piece& piece, Bytes bytes) {
        Partial& whole = partial_[sequence];
        if (whole.bytes.size() != piece.whole_size) {
            whole.bytes.resize(piece.whole_size);
            whole.missing = (1U << round_up(piece.whole_size, piece_size) / piece_size) - 1;
        }
        std::memcpy(&whole.bytes[piece.index * piece_size], bytes.data(), bytes.size());
        whole.missing &= ~(1U << piece.index);
        if (whole.missing == 0) return std::move(partial_.extract(sequence).mapped().bytes);
        if (partial_.size() > max_partial) partial_.erase(std::prev(partial_.end()));
        return {};
    }

private:
    static constexpr std::size_t max_partial = 64;

    struct Partial {
        std::vector<std::byte> bytes;
        unsigned missing = 0;  // a bit for each piece
    };

    std::map<Sequence, Partial> partial_;
};

}  // namespace srd::udp
