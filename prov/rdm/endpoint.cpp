// An endpoint's life: opening its devices, polling them, and closing.
#include "rdm/endpoint.hpp"

namespace srd::rdm {

Endpoint::Endpoint(const Settings& settings, RegionTable& regions, Alarm& alarm, const Options& options)
    : settings_(settings),
      regions_(regions),
      attention_(alarm),
      queue_pairs_(options.open_queue_pairs({*this, settings, stats_, attention_, options.open_to_strangers,
                                             options.datagrams, options.job_key, wire::version})),
      backlog_limit_(options.backlog_limit) {}

void Endpoint::start(const Bindings& bindings) {
    reporter_.bind(bindings);
    peers_.attach(*bindings.addresses);
}

bool Endpoint::poll(QueuePair::Depth depth) {
    // First, so that the devices send what it stages.
    bool worked = !busy_.empty() && tend_busy_channels();
    for (const auto& pair : queue_pairs_) worked |= pair->poll(depth);
    send_owed_answers();
    return worked;
}

// Open MPI spins in a blocking send without yielding, and the peer may be waiting for this core. So about 20
// µs of polls that find nothing give it up. One that reads the network takes far longer than one that does
// not.
bool Endpoint::idled_long() {
    for (const auto& pair : queue_pairs_) idleness_ += pair->polls_descriptor() ? 16 : 1;
    if (idleness_ < 1024) return false;
    idleness_ = 0;
    return true;
}

Time Endpoint::arm() {
    Time time = never;
    for (const auto& pair : queue_pairs_) time = std::min(time, pair->arm());
    return time;
}

void Endpoint::begin_closing() {
    closing_ = true;
    reporter_.fall_silent();
    for (Channel& channel : channels_) {
        for (Operation& operation : channel.operations) {
            // The peer would be left with half a request, or the program without a payload that it has let go
            // of.
            const bool half_sent =
                operation.stage == Stage::segmenting || operation.stage == Stage::assembling;
            const bool reported = is_initiator(operation.role) && (operation.request.flags & FI_INJECT);
            if (!half_sent && !reported && operation.copying == 0) release(operation);
        }
        pump(channel);
    }
}

bool Endpoint::owes_delivery() {
    for (Channel& channel : channels_) {
        const auto unsent = [](const Operation& operation) {
            return is_initiator(operation.role) && operation.stage != Stage::unconfirmed;
        };
        if (!channel.replies.empty() || channel.operations.find(unsent)) return true;
        for (std::size_t index = 0; index < channel.unanswered_count(); ++index) {
            if (channel.express->unanswered[index].flags & FI_INJECT) return true;
        }
    }
    return !std::ranges::all_of(queue_pairs_, [](const auto& pair) { return pair->drained(); });
}

void Endpoint::say_goodbye() {
    while (Channel* channel = channels_.front()) fail(*channel, Status::flushed);
    for (const auto& pair : queue_pairs_) pair->say_goodbye();
}

}  // namespace srd::rdm
