// Receives, and the messages that they match.
#include "base/error.hpp"
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

Arrival decode(std::uint8_t flags, Bytes& body) {
    const auto envelope = wire::expect<wire::Envelope>(body);
    Arrival arrival{flags, flags & wire::tagged ? envelope.tag : 0, envelope.data, body.size()};
    if (!(flags & (wire::has_transfer | wire::rendezvous))) [[likely]]
        return arrival;
    const auto transfer = wire::expect<wire::Transfer>(body);
    arrival.sender = transfer.sender;
    arrival.length = transfer.length;
    if (flags & wire::rendezvous) {
        arrival.window = wire::expect<Window>(body);
        wire::require(body.empty() && arrival.sender != PoolId::none, "an announcement is malformed");
    } else {
        wire::require(body.size() <= arrival.length && arrival.length <= wire::max_eager_size,
                      "a message has a wrong length");
    }
    return arrival;
}

}  // namespace

void Endpoint::queue_receive(const Request& request) {
    check_peer(request);
    if (request.flags & (FI_PEEK | FI_CLAIM)) [[unlikely]]
        return probe(request);

    Matcher& matcher = matcher_for(request.kind & FI_TAGGED);
    operations_.reserve();
    Receive& posted = post_receive(matcher, request);
    while (Unexpected* message = matcher.find_message(request)) {
        try {
            operations_.reserve();
        } catch (const std::bad_alloc&) {
            return withdraw(
                posted);  // a multi-receive buffer, which later messages would otherwise reach first
        }
        Operation& receive = take_receive(matcher, posted, message->arrival.length);
        const bool takes_more = receive.parent && receive.parent->state == Receive::State::posted;
        matcher.remove(*message);
        receive_unexpected(receive, *message);
        if (!takes_more) return;
    }
}

void Endpoint::on_message(Channel& channel, std::uint8_t flags, Bytes body) {
    const Arrival arrival = decode(flags, body);
    ++stats_.messages_received;
    Matcher& matcher = matcher_for(flags & wire::tagged);
    Receive* posted = matcher.find_receive(arrival.tag, channel.peer);
    if (!posted) return store(channel, arrival, body);

    Operation& receive = take_receive(matcher, *posted, arrival.length);
    arrival.describe_in(receive.request);
    receive.length = arrival.length;
    if (flags & (wire::has_transfer | wire::rendezvous))
        return begin_receiving(receive, arrival, channel, body);
    end_receive(receive, receive.request.buffers.write(0, body) ? Status::ok : Status::local_access,
                channel.peer);
    operations_.destroy(receive);
}

// The operation that will hold a message: in the whole of the receive, or in a slice of a multi-receive
// buffer.
Operation& Endpoint::take_receive(Matcher& matcher, Receive& posted, std::size_t length) {
    Operation& receive = operations_.create(Role::receive, Stage::matched, posted.request);
    if (!(posted.request.flags & FI_MULTI_RECV)) [[likely]] {
        matcher.remove(posted);
        receives_.destroy(posted);
        return receive;
    }
    const std::size_t free = posted.request.buffers.size() - posted.used;
    const std::size_t taken = std::min(length, free);
    receive.request.buffers = posted.request.buffers.slice(posted.used, taken);
    receive.parent = &posted;
    ++posted.slices;
    posted.used += taken;
    if (free - taken < std::max<std::size_t>(min_multi_receive_, 1)) {
        matcher.remove(posted);
        posted.state = Receive::State::full;
    }
    return receive;
}

// For a message that is not whole yet, or whose sender awaits a reply.
void Endpoint::begin_receiving(Operation& receive, const Arrival& arrival, Channel& channel, Bytes payload) {
    join(receive, channel);
    receive.partner = arrival.sender;
    if (!(arrival.flags & wire::rendezvous)) return accept_payload(channel, receive, payload);
    receive.remote = arrival.window;
    begin_fetch(channel, receive);
}

// The message has left the matcher.
void Endpoint::receive_unexpected(Operation& receive, Unexpected& message) {
    message.arrival.describe_in(receive.request);
    receive.length = message.arrival.length;
    const Bytes payload = message.payload.bytes().first(message.stored);
    if (Channel* channel = message.channel) {
        if (channel->storing == &message) channel->storing = nullptr;
        begin_receiving(receive, message.arrival, *channel, payload);
        channel->link->ring_doorbell();
        attention_.rouse();
    } else {
        if (message.status == Status::ok && !receive.request.buffers.write(0, payload))
            message.status = Status::local_access;
        end_receive(receive, message.status, message.peer);
        operations_.destroy(receive);
    }
    discard(message);
}

// FI_PEEK, FI_CLAIM and FI_DISCARD.
void Endpoint::probe(const Request& request) {
    const auto take = [&](Unexpected& message, std::uint64_t kept_flags) {
        Operation& receive = operations_.create(Role::receive, Stage::matched, request);
        receive.request.flags &= kept_flags;
        if (request.flags & FI_DISCARD) {
            receive.request.buffers = {};
            receive.request.counter = nullptr;
        }
        if (request.flags & FI_PEEK) tagged_.remove(message);
        receive_unexpected(receive, message);
    };
    if (!(request.flags & FI_PEEK)) {
        Unexpected* message =
            claimed_.find([&](const Unexpected& other) { return other.claimant == request.context; });
        if (!message) refuse(FI_EINVAL, "no message was claimed with this context");
        return take(*message, ~std::uint64_t{0});
    }

    // A peek is no receive: it is not counted, and its answer always makes an entry.
    Request answer = request;
    answer.flags |= FI_COMPLETION;
    answer.counter = nullptr;
    answer.buffers = {};
    poll(QueuePair::Depth::quick);
    attention_.rouse();
    Unexpected* message = tagged_.find_message(request);
    if (!message) return reporter_.failed(answer, FI_ENOMSG);
    operations_.reserve();  // nothing may fail once it is answered
    message->arrival.describe_in(answer);
    reporter_.received(answer, message->arrival.length, message->peer);

    if (request.flags & FI_DISCARD) return take(*message, ~FI_COMPLETION);
    if (!(request.flags & FI_CLAIM)) return;
    tagged_.remove(*message);
    message->claimant = request.context;
    claimed_.push_back(*message);
}

void Endpoint::end_receive(Operation& receive, Status status, const Peer& from) {
    Receive* const buffer = receive.parent;
    const bool last = buffer && --buffer->slices == 0 && buffer->state != Receive::State::posted;
    const bool cancelled = last && buffer->state == Receive::State::cancelled;
    if (last && !cancelled) receive.request.flags |= releases_buffer;

    if (status == Status::ok) [[likely]]
        reporter_.received(receive.request, receive.length, from);
    else if (!(receive.request.flags & FI_PEEK))
        reporter_.failed(receive.request, receive.length, status, from);

    if (cancelled) report_cancelled(buffer->request);
    if (last) receives_.destroy(*buffer);
}

}  // namespace srd::rdm
