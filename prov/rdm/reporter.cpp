#include "rdm/reporter.hpp"

#include "base/log.hpp"

namespace srd::rdm {
namespace {

constexpr std::size_t admissions_at_once = 256;
// What admit() leaves for admit_relief().
constexpr std::size_t room_for_relief = 64;

Report never_begun(Report report) {
    report.length = 0;
    if (report.flags & FI_MULTI_RECV) report.flags |= releases_buffer;  // this is the end of the whole buffer
    return report;
}

void announce_last(const Report& report) {
    if (report.counter && (report.flags & releases_buffer)) report.counter->expect_last();
}

}  // namespace

void Reporter::bind(const Bindings& bindings, std::function<std::size_t()> count_open) {
    const std::array queues{bindings.transmit_queue, bindings.receive_queue};
    if (queues[0] || queues[1]) rooms_.reserve(queues.size());
    std::erase_if(rooms_, [&](const Room& room) {
        const bool stays = room.queue == queues[0] || room.queue == queues[1];
        if (!stays) room.queue->release(room.entries);
        return !stays;
    });
    for (CompletionQueue* queue : queues) {
        if (queue && std::ranges::count(rooms_, queue, &Room::queue) == 0) rooms_.push_back({queue});
    }
    admissions_ = 0;
    bound_ = bindings;
    count_open_ = std::move(count_open);
    const bool simple = bound_.receive_queue && !bound_.report_source && !bound_.unknown_source_is_error;
    simple_queue_ = simple ? bound_.receive_queue : &CompletionQueue::with_no_room();
}

void Reporter::fall_silent() {
    bind({.addresses = bound_.addresses}, {});
    silent_ = true;
}

void Reporter::set_aside(std::size_t admissions, std::size_t slack) {
    for (Room& room : rooms_) {
        const std::size_t entries = count_open_() + admissions;
        room.queue->set_aside(room.entries, entries, slack);
        room.entries = entries;
    }
}

void Reporter::admit_more() {
    admissions_ = 0;
    set_aside(admissions_at_once, room_for_relief);
    admissions_ = admissions_at_once - 1;
}

bool Reporter::try_admit() try {
    admit();
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

void Reporter::admit_relief() try { admit(); } catch (const std::bad_alloc&) {
    set_aside(1, 0);
}

std::size_t Reporter::trim() {
    std::size_t freed = 0;
    for (Room& room : rooms_) {
        const std::size_t needed = std::min(room.entries, count_open_() + admissions_);
        room.queue->release(std::exchange(room.entries, needed) - needed);
        freed += room.queue->trim();
    }
    return freed;
}

bool Reporter::is_swollen() const {
    return std::ranges::any_of(rooms_, [](const Room& room) { return room.queue->is_swollen(); });
}

void Reporter::received(const Report& report, std::size_t capacity, const Peer& from) {
    if (report.length > capacity && !(report.flags & (FI_PEEK | FI_DISCARD))) {
        Completion completion = completion_for(report, &from);
        completion.entry.len = capacity;
        return push_failure(report, completion, {.error = FI_ETRUNC, .overflow = report.length - capacity});
    }
    const bool is_error = bound_.unknown_source_is_error && !from.inserted() && !(report.flags & FI_DISCARD);
    if ((report.flags & (FI_COMPLETION | releases_buffer)) || is_error) push_from(report, from);
    announce_last(report);
    count(report);
}

void Reporter::tell_of_failure(const Peer& peer, Status status) noexcept try {
    const PeerText text = text_of(peers_.name_of(peer), troubles_);
    log::warn(text.data(), ": ", srd::describe(status).cause);
    if (troubles_ != Troubles{} && !std::exchange(has_told_, true))
        log::tell_user(concat("srd: cannot reach ", text.data(), "; srd-info --connect checks the paths"));
} catch (const std::exception&) {
    return;  // the entries still say it
}

void Reporter::failed(const Report& report, Status status, const Peer& peer) {
    push_failure(report, completion_for(report, report.kind & FI_RECV ? &peer : nullptr),
                 {.error = srd::describe(status).error,
                  .status = status,
                  .peer = peer.address,
                  .alternates = peers_.name_of(peer).alternates,
                  .troubles = peer.address == explained_ ? troubles_ : Troubles{}});
}

void Reporter::unmatched(Report report, Status status, const Peer& peer) {
    failed(never_begun(report), status, peer);
}

void Reporter::failed(Report report, int error) {
    report = never_begun(report);
    push_failure(report, completion_for(report, nullptr), {.error = error});
}

// `from` is for what came in.
Completion Reporter::completion_for(const Report& report, const Peer* from) const {
    const std::uint64_t flags = report.kind | (from ? report.flags & FI_REMOTE_CQ_DATA : 0) |
                                (report.flags & releases_buffer ? FI_MULTI_RECV : 0);
    const bool named = from && bound_.report_source && from->inserted();
    return {{report.context, flags, report.length, report.buffer, report.data, report.tag},
            named ? bound_.addresses->find(from->index)->source_id : FI_ADDR_NOTAVAIL};
}

void Reporter::push_from(const Report& report, const Peer& from) {
    if (!bound_.receive_queue || (report.flags & disowned)) return;
    if (bound_.unknown_source_is_error && !from.inserted())
        return bound_.receive_queue->push(
            completion_for(report, &from),
            {.error = FI_EADDRNOTAVAIL, .peer = from.address, .alternates = peers_.name_of(from).alternates});
    bound_.receive_queue->push(completion_for(report, &from));
}

void Reporter::push_failure(const Report& report, const Completion& completion, const Failure& failure) {
    if (silent_ || (report.flags & disowned)) return;
    if (CompletionQueue* queue = report.kind & FI_RECV ? bound_.receive_queue : bound_.transmit_queue)
        queue->push(completion, failure);
    announce_last(report);
    if (report.counter) report.counter->add_errors(1);
    if (failure.error == FI_ENOMSG || failure.error == FI_ECANCELED) return;
    ++stats_.errors;
    try {
        ++error_counts_[{failure.status, failure.error}];
    } catch (const std::bad_alloc&) {  // the operation has been reported, and must still be released
    }
}

}  // namespace srd::rdm
