// How express writes and atomics end. Shared memory keeps their order, so an answer need not name them: it
// says how the oldest so many ended. One answer serves all the successes that a poll found in a row.
#include "rdm/endpoint.hpp"

namespace srd::rdm {

void Endpoint::send_answer(Channel& channel, std::uint64_t count, Status status, Bytes fetched) {
    const struct {
        wire::Header header;
        std::uint64_t count;
    } answer{{.kind = wire::Kind::answer, .detail = static_cast<std::uint16_t>(status)}, count};
    send_reply(channel, bytes_of(answer), fetched);
}

void Endpoint::on_answer(Channel& channel, Status status, Bytes body) {
    auto count = wire::expect<std::uint64_t>(body);
    wire::require(count > 0 && count <= channel.unanswered_count(), "an answer is to no request");
    for (Fifo<Unanswered>& unanswered = channel.express->unanswered; count > 0; --count) {
        const Unanswered& oldest = unanswered.front();
        const std::size_t fetched = status == Status::ok && (oldest.kind & FI_READ) ? oldest.length : 0;
        wire::require(body.size() == fetched, "an atomic's result has the wrong size");
        if (oldest.results && !closing_) copy_bytes(oldest.results, body.data(), fetched);
        report_answered(oldest, status, channel.peer);
        unanswered.pop_front();
    }
    if (!channel.requests.empty()) mark_busy(channel);  // a fence may have lifted
}

void Endpoint::report_answered(const Unanswered& request, Status status, const Peer& peer) {
    if (request.reported) return;
    if (status == Status::ok) [[likely]]
        return reporter_.transmitted(request.as_request(), request.length);
    reporter_.failed(request.as_request(), request.length, status, peer);
}

// Fails them all, or those that would fetch into `region`. They keep their places, for answers may still
// come.
void Endpoint::fail_unanswered(Channel& channel, Status status, const MemoryOwner* region) {
    for (std::size_t index = 0; index < channel.unanswered_count(); ++index) {
        Unanswered& request = channel.express->unanswered[index];
        if (region && (request.results_owner != region || request.length == 0)) continue;
        report_answered(request, status, channel.peer);
        request.reported = true;
        request.results = nullptr;
    }
}

}  // namespace srd::rdm
