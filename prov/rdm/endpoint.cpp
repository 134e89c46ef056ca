// An endpoint's life: opening its devices, polling them, and closing.
#include "rdm/endpoint.hpp"

#include <thread>

#include "base/log.hpp"
#include "device/shm/queue_pair.hpp"

namespace srd::rdm {

Endpoint::Endpoint(const Settings& settings, RegionTable& regions, Alarm& alarm, const Options& options)
    : settings_(settings), regions_(regions), attention_(alarm) {
    const QueuePairContext context{
        *this, settings, stats_, attention_, options.open_to_strangers, options.datagrams, options.job_key};
    network_ = options.open_network(context);
    if (!options.shared_memory) return;
    try {
        local_ = std::make_unique<shm::ShmQueuePair>(context, address());
    } catch (const Error& error) {
        log::warn("peers on this host will use the network: ", error.what());
    }
}

void Endpoint::start(const Bindings& bindings) {
    reporter_.bind(bindings);
    peers_.attach(*bindings.addresses);
}

bool Endpoint::poll(QueuePair::Depth depth) {
    // First, so that the devices send what it stages.
    bool worked = !busy_.empty() && tend_busy_channels();
    if (local_) worked |= local_->poll(depth);
    send_owed_answers();
    worked |= network_->poll(depth);
    return worked;
}

// Open MPI spins in a blocking send without yielding, and the peer may be waiting for this core. So about 20
// µs of polls that find nothing give it up. One that reads the network takes far longer than one that does
// not.
void Endpoint::wait_politely() {
    idleness_ += network_->polls_descriptor() ? 16 : 1;
    if (idleness_ < 1024) return;
    idleness_ = 0;
    std::this_thread::yield();
}

Time Endpoint::arm() { return std::min(network_->arm(), local_ ? local_->arm() : never); }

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
    return !network_->drained();
}

void Endpoint::say_goodbye() {
    while (Channel* channel = channels_.front()) fail(*channel, Status::flushed);
    for (QueuePair* device : devices()) {
        if (device) device->say_goodbye();
    }
}

}  // namespace srd::rdm
