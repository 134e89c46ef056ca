#include "device/udp/queue_pair.hpp"

#include "base/log.hpp"

namespace srd::udp {
namespace {

using State = UdpLink::State;

// How long quick polls keep reading a socket that has gone quiet.
constexpr Duration busy_time = 1s;

}  // namespace

UdpQueuePair::UdpQueuePair(const QueuePairContext& context, std::unique_ptr<Network> network,
                           const Address& name)
    : network_(std::move(network)), commons_{context, *network_, name} {}

Link* UdpQueuePair::connect(const Address& peer) {
    if (peer.transport != Transport::udp || is_ipv4(peer.gid) != is_ipv4(address().gid)) return nullptr;
    const auto offered = [&](const UdpLink& other) {
        return other.state() == State::accepting && !other.owner && other.peer().same_endpoint(peer);
    };
    if (UdpLink* begun = links_.find(peer.place(), offered)) return begun;
    UdpLink& link = links_.add(commons_, peer);
    link.start_connecting();
    return &link;
}

bool UdpQueuePair::poll(Depth depth) {
    if (depth == Depth::quick && !polls_descriptor()) return false;
    ++commons_.polls;
    now_is_fresh_ = false;
    const bool received = network_->receive(*this, depth == Depth::thorough);
    if (!now_is_fresh_) now_ = network_->now();
    if (commons_.next_timer <= now_) run_timers();

    const bool worked = received || !commons_.dirty.empty();
    while (UdpLink* link = commons_.dirty.front()) {
        link->flush(now_);
        commons_.dirty.remove(*link);
        if (link->state() == State::ended) links_.remove(*link);
    }
    commons_.context.attention.satisfied();

    if (worked) last_work_ = now_;
    if (depth == Depth::thorough && now_ - last_work_ > busy_time && commons_.timed.empty())
        commons_.busy.store(false, std::memory_order_relaxed);
    return worked;
}

Time UdpQueuePair::arm() {
    return std::min(commons_.timed.empty() ? never : commons_.next_timer, network_->deadline());
}

bool UdpQueuePair::drained() const {
    return network_->deadline() == never && std::all_of(links_.begin(), links_.end(), [](const auto& entry) {
               return entry.second.drained();
           });
}

void UdpQueuePair::say_goodbye() {
    leaving_ = true;
    for (auto& [id, link] : links_) link.close(Status::no_destination);
}

void UdpQueuePair::run_timers() {
    commons_.next_timer = never;
    for (UdpLink& link : commons_.timed) {
        if (link.deadline() <= now_)
            link.on_timer(now_);  // which leaves it dirty, to be scheduled anew
        else
            commons_.next_timer = std::min(commons_.next_timer, link.deadline());
    }
}

void UdpQueuePair::on_datagram(const Place& from, Bytes datagram) {
    if (!std::exchange(now_is_fresh_, true)) now_ = network_->now();
    std::uint64_t& bad = commons_.context.stats.udp_bad_datagrams;
    const auto header = take<Header>(datagram);
    if (!header) return void(++bad);
    if (header->version != wire_version && header->kind != Kind::reset) {
        log::warn(to_string(from), " speaks wire version ", int{header->version}, ", and we speak ",
                  int{wire_version});
        ++bad;
        return send_reset(from, *header, Status::feature_mismatch);
    }
    if (header->kind > Kind::close) return void(++bad);
    if (header->kind == Kind::hello) return on_hello(from, *header, datagram);

    UdpLink* link = links_.find(header->to);
    const bool known = link && (link->peer_id() == header->from || link->peer_id() == ConnectionId::none);
    if (known && link->state() == State::accepting && header->kind != Kind::reset &&
        header->kind != Kind::close)
        admit(*link);
    if (known) link->on_datagram(*header, datagram, now_);
    if (header->kind == Kind::reset) return;
    // A reset also confirms a close.
    if (!known || header->kind == Kind::close) send_reset(from, *header, Status::remote_abort);
    if (!known && header->kind != Kind::close) ++bad;
}

void UdpQueuePair::on_hello(const Place& from, const Header& header, Bytes body) {
    const auto greeting = take<Greeting>(body);
    if (!greeting || !greeting->sender.complete() || header.from == ConnectionId::none)
        return void(++commons_.context.stats.udp_bad_datagrams);
    const bool stranger = greeting->recipient_qkey == Address::any_qkey && commons_.context.open_to_strangers;
    if (leaving_ || (greeting->recipient_qkey != address().qkey && !stranger)) {
        ++commons_.context.stats.udp_bad_datagrams;
        return send_reset(from, header, Status::no_destination);
    }

    const Address& peer = greeting->sender;
    // Our welcome may have been lost. Or our hellos have crossed, and then the link that we began serves
    // both.
    UdpLink* link =
        links_.find(peer.place(), [&](const UdpLink& other) { return other.peer_id() == header.from; });
    if (!link)
        link = links_.find(peer.place(), [&](const UdpLink& other) {
            return other.state() == State::connecting && other.peer().same_endpoint(peer);
        });
    (link ? *link : links_.add(commons_, peer)).on_hello(from, header, *greeting);
}

// The peer has named our id, so it is there and has had our welcome.
void UdpQueuePair::admit(UdpLink& link) {
    const auto is_predecessor = [&](const UdpLink& other) {
        return other.state() == State::up && other.peer().qkey != link.peer().qkey;
    };
    while (UdpLink* old = links_.find(link.peer().place(), is_predecessor)) old->fail(Status::remote_abort);
    if (link.owner || commons_.context.events.on_accept(link, link.peer()))
        link.come_up();
    else
        link.close();
}

void UdpQueuePair::on_refusal(Bytes quoted) {
    const auto header = take<Header>(quoted);
    UdpLink* link = header ? links_.find(header->from) : nullptr;
    // A hello from before the peer started says nothing of the link that has come up since.
    if (link && link->peer_id() == header->to) link->on_refusal();
}

// No larger than any datagram that can cause it.
void UdpQueuePair::send_reset(const Place& to, const Header& cause, Status status) {
    const Header reset{.to = cause.from, .from = cause.to, .sequence = static_cast<std::uint32_t>(status)};
    network_->send(to, bytes_of(reset), sizeof reset);
}

}  // namespace srd::udp
