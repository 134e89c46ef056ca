// Datagrams on their way out. They lie end to end, but for borrowed payloads, whose places are holes.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"

namespace srd::udp {

// A payload that stays in its owner's memory.
struct Loan {
    std::byte* hole;
    const std::byte* start;
    std::size_t size;  // 0 when nothing is borrowed

    // Ends the loan.
    void fill_hole() {
        copy_bytes(hole, start, size);
        size = 0;
    }
};

struct Train {
    Bytes bytes;
    std::size_t segment_size = bytes.size();  // of each datagram, though the last may be shorter
    std::span<const Loan> loans;              // in order, and at most one in each datagram

    bool empty() const { return bytes.empty(); }
    bool lone() const { return bytes.size() <= segment_size; }

    // Takes the first datagram off.
    Train pop() {
        const Bytes first = bytes.first(std::min(segment_size, bytes.size()));
        bytes = bytes.subspan(first.size());
        const std::span own = loans.first(!loans.empty() && loans.front().hole < bytes.data() ? 1 : 0);
        loans = loans.subspan(own.size());
        return {first, first.size(), own};
    }

    // Visits the memory that it is gathered from, in order.
    void for_each_part(auto visit) const {
        const std::byte* next = bytes.data();
        for (const Loan& loan : loans) {
            visit(Bytes(next, loan.hole));
            visit(Bytes(loan.start, loan.size));
            next = loan.hole + loan.size;
        }
        if (const std::byte* end = bytes.data() + bytes.size(); next != end) visit(Bytes(next, end));
    }

    // Gives the part of `room` that it has filled.
    Bytes copy_to(MutableBytes room) const {
        for_each_part([rest = room](Bytes part) mutable { put_bytes(rest, part); });
        return room.first(bytes.size());
    }
};

}  // namespace srd::udp
