// Cuts one payload into packets. It lends the bytes to a link that gains by that, and otherwise copies them.
#pragma once

#include "device/queue_pair.hpp"
#include "memory/staging.hpp"

namespace srd::rdm {

class Packer {
public:
    enum class Split { never, allowed };
    enum class Result { sent, no_room, unreadable };
    struct Packed {
        Result result;
        std::size_t size = 0;
        Handover handover = Handover::staged;
    };

    // Sends `head` with the bytes from `next` on, as far towards `end` as fit, and moves `next` past them.
    template <class Head>
    Packed send(Link& link, const Head& head, const Buffers& payload, std::uint64_t& next, std::uint64_t end,
                Split split) {
        const Slice run = payload.slice_at(next);
        const std::size_t in_run = std::min(run.size, end - next);
        const bool staged = payload.accelerator() && !reaches_all(link, payload);
        if (next >= decided_until_) {
            decided_until_ = next + in_run;
            lending_ = in_run > 0 && !staged && link.borrows(run.first(in_run));
        }
        const bool lend = lending_ && (split == Split::allowed || in_run == end - next);
        const std::size_t headers = head.size(), most = headers + (lend ? in_run : end - next);
        MutableBytes packet = link.reserve(split == Split::never ? most : headers + 1, most,
                                           Link::line_up(headers, run.start, in_run));
        if (packet.empty()) return {Result::no_room};
        Packed packed{Result::sent, packet.size()};
        MutableBytes room = packet.subspan(headers);
        const std::size_t size = room.size();
        const Slice lent = lend     ? run.first(size)
                           : staged ? Slice{}
                                    : borrowed_tail(link, payload, next + in_run, next + size);
        room = room.first(size - lent.size);
        if (!staged && !run.accelerator() && room.size() <= in_run)
            link.put_payload(room, run.first(room.size()).bytes());
        else if (!room.empty() &&
                 !staging_.read(payload, next, room, lent.size > 0 ? next + room.size() : end))
            return {Result::unreadable};
        head.write(packet);  // last, since a reader may be polling that line
        if (lent.size > 0)
            link.gather(packed.size - lent.size, lent);
        else
            packed.handover = link.commit(packed.size);
        has_lent_ |= lent.size > 0;
        next += size;
        return packed;
    }

    // For bytes that are to be free as soon as they are sent.
    void never_lend() {
        lending_ = false;
        decided_until_ = UINT64_MAX;
    }
    // Whether it has lent anything since it was last asked.
    bool take_loan() { return std::exchange(has_lent_, false); }

private:
    // If not, the first packet stages as much as it can, so that a copy fails before anything has been sent.
    static bool reaches_all(const Link& link, const Buffers& payload) {
        return link.registrar() && std::ranges::all_of(payload.parts(), [](const Slice& part) {
                   return !part.accelerator() || part.is_registered();
               });
    }
    // A packet of two parts, as a header of the program's and its data, can lend the second. Otherwise empty.
    Slice borrowed_tail(const Link& link, const Buffers& payload, std::uint64_t begin,
                        std::uint64_t end) const {
        if (begin >= end || decided_until_ == UINT64_MAX || !link.registrar()) return {};
        const Slice tail = payload.slice_at(begin);
        return tail.size == end - begin && link.borrows(tail) ? tail : Slice{};
    }

    Staging staging_;
    std::uint64_t decided_until_ = 0;  // `lending_` holds for the bytes before this
    bool lending_ = false;
    bool has_lent_ = false;
};

}  // namespace srd::rdm
