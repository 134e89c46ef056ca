#include "device/udp/queue_pair.hpp"

namespace srd::udp {
namespace {

using State = UdpLink::State;

// How long quick polls keep reading a socket that has gone quiet.
constexpr Duration busy_time = 1s;
// Further peers go unanswered, and so try again.
constexpr std::size_t max_half_open = 16 * 1024;
constexpr Duration read_interval = 5us;
constexpr Duration short_absence = 100us, absence = 1ms;
constexpr unsigned max_catch_up_reads = 256;
// Fewer packets take too little memory to wake up for.
constexpr std::uint64_t least_burst = 32;
// A burst is over when this long has passed with so few.
constexpr Duration calm_time = 1s;
constexpr std::uint64_t most_calm_packets = 4096;

// Where the sender of a hello receives.
Route route_of(const Route& from, const UdpHeader& header, const UdpGreeting& hello) {
    return header.path == 0 ? from : Route({from.gid, hello.sender.qpn}, from.socket);
}

}  // namespace

UdpQueuePair::UdpQueuePair(const QueuePairContext& context, std::unique_ptr<Network> network,
                           const Address& address, std::vector<Listing> listings)
    : network_(std::move(network)), shared_{context, *network_, address, std::move(listings)} {}

Link* UdpQueuePair::connect(const Name& peer) {
    if (peer.first.transport != Transport::udp) return nullptr;
    auto contact = std::make_unique<Contact>(*network_, peer);
    if (!contact->is_possible()) return nullptr;
    const auto offered = [&](const UdpLink& other) {
        return other.state() == State::accepting && !other.owner && other.peer().same_endpoint(peer.first) &&
               contact->includes(other.route());
    };
    if (UdpLink* begun = links_.find(peer.first.place(), offered)) return begun;
    UdpLink& link = add_link(peer.first, std::move(contact));
    link.start_connecting();
    return &link;
}

UdpLink& UdpQueuePair::add_link(const Address& peer, std::unique_ptr<Contact> contact) {
    shared_.timers.reserve(links_.size() + 1);
    return links_.add(shared_, peer, std::move(contact));
}

void UdpQueuePair::remove_link(UdpLink& link) {
    links_.remove(link);
    shared_.timers.shrink_to(links_.size());
}

// A read of the socket takes several times as long as a message within the host, so while those flow and the
// socket has had nothing, it is read only now and then.
bool UdpQueuePair::gives_way() {
    const std::uint64_t packets = shared_.context.stats.packets_within_host();
    const bool flowing = std::exchange(packets_within_host_, packets) != packets;
    if (!flowing && gives_way_until_ <= now_) return false;
    const Time now = network_->now();
    if (flowing) gives_way_until_ = now + read_interval;
    return now - now_ < read_interval && last_work_ < now_ && shared_.dirty.empty();
}

bool UdpQueuePair::move_datagrams(Depth depth) {
    if (depth == Depth::quick && gives_way()) return false;
    ++shared_.polls;
    now_is_fresh_ = false;
    const Time last_poll = now_;
    bool received = network_->receive(*this, depth == Depth::thorough);
    if (!now_is_fresh_) now_ = network_->now();
    // A quick read may pass over some peers, which only the next poll's being soon makes up for.
    if (depth == Depth::quick && now_ - last_poll > short_absence) received |= network_->receive(*this, true);
    if (received) shared_.busy.store(true, std::memory_order_relaxed);
    // After an absence, the answers that the timers wait for may be in the socket already.
    if (received && now_ - last_poll > absence && shared_.timers.next() <= now_) [[unlikely]] {
        for (unsigned reads = 0; reads < max_catch_up_reads && network_->receive(*this, true);) ++reads;
    }
    while (UdpLink* link = shared_.timers.pop_due(now_)) link->on_timer(now_);

    const bool worked = received || !shared_.dirty.empty();
    while (UdpLink* link = shared_.dirty.front()) {
        link->flush(now_);
        shared_.dirty.remove(*link);
        if (link->state() == State::ended) remove_link(*link);
    }
    shared_.free_idle_send_states();
    trim_after_burst();
    shared_.context.activity.satisfied();
    shared_.hold_limit.on_poll(now_);

    if (worked) last_work_ = now_;
    if (depth == Depth::thorough && now_ - last_work_ > busy_time && shared_.timers.empty() &&
        network_->use_only_descriptor())
        shared_.busy.store(false, std::memory_order_relaxed);
    return worked;
}

void UdpQueuePair::trim_after_burst() {
    const Stats& stats = shared_.context.stats;
    const std::uint64_t packets = stats.udp_packets_sent + stats.udp_packets_received - packets_counted_;
    const bool waiting = trim_at_ != never;
    if (waiting ? now_ < trim_at_ : packets < least_burst) return;
    packets_counted_ += packets;
    const bool done = waiting && packets < most_calm_packets && shared_.trim();
    trim_at_ = done ? never : now_ + calm_time;
}

Time UdpQueuePair::arm() {
    if (!network_->use_only_descriptor()) return Time{};
    return std::min({shared_.timers.next(), network_->deadline(), trim_at_});
}

bool UdpQueuePair::drained() const {
    return network_->deadline() == never && shared_.closing == 0 &&
           !shared_.send_states.find([](const SendState& state) { return !state.window.empty(); });
}

void UdpQueuePair::say_goodbye() {
    leaving_ = true;
    links_.for_each([](UdpLink& link) { link.close(Status::no_destination); });
}

void UdpQueuePair::on_datagram(const Route& from, Bytes datagram, Congestion congestion) try {
    if (!std::exchange(now_is_fresh_, true)) now_ = network_->now();
    if (!route_datagram(from, datagram, congestion)) ++shared_.context.stats.udp_bad_datagrams;
} catch (const std::bad_alloc&) {
    hold_sender(from, datagram);
}

// The datagram has not been acknowledged, so it will come again.
void UdpQueuePair::hold_sender(const Route& from, Bytes datagram) {
    const UdpHeader header = take<UdpHeader>(datagram).value_or(UdpHeader{});
    if (header.kind != UdpKind::hello) {
        if (UdpLink* link = links_.find(header.to)) link->hold_peer(now_);
    } else if (const auto hello = UdpGreeting::parse(header, datagram)) {
        send_challenge(route_of(from, header, *hello), header, UdpHeader::no_memory);
    }
}

// False for a datagram that no correct peer of ours sent lately.
bool UdpQueuePair::route_datagram(const Route& from, Bytes datagram, Congestion congestion) {
    const bool too_long = datagram.size() > max_datagram_size;
    const auto header = take<UdpHeader>(datagram);
    if (!header || too_long) return false;
    if (header->version != wire_version && header->kind != UdpKind::reset) {
        // A stranger's noise is not worth the user's attention.
        const auto hello = header->kind == UdpKind::hello ? take<Greeting>(datagram) : std::nullopt;
        if (hello && shared_.greeter.may_connect(*hello))
            shared_.greeter.report_versions(from, header->version);
        send_reset(from, *header, Status::feature_mismatch);
        return false;
    }
    if (header->kind > UdpKind::rail_echo) return false;
    if (header->kind == UdpKind::hello) return on_hello(from, *header, datagram);

    const bool ending = header->kind == UdpKind::reset || header->kind == UdpKind::close;
    UdpLink* link = links_.find(header->to);
    if (link && header->kind == UdpKind::challenge)
        return link->on_datagram(from, *header, datagram, congestion, now_);
    // A reset names no id of the peer's if it answers a hello, which says nothing of a link that has moved
    // on.
    if (link && link->peer_id() != header->from &&
        (link->peer_id() != ConnectionId::none || header->kind == UdpKind::reset))
        link = nullptr;
    // It may have been meant for another host that has our address, whose link a reset would end.
    if (!link && header->kind == UdpKind::rail_probe) return false;
    // A reset also confirms a close.
    if (header->kind == UdpKind::close || (!link && !ending)) send_reset(from, *header, Status::remote_abort);
    if (!link) return ending;
    if (link->state() == State::accepting && !ending) admit(*link);
    const bool was_connecting = link->state() == State::connecting;
    const bool sound = link->on_datagram(from, *header, datagram, congestion, now_);
    if (was_connecting && link->state() == State::up) end_predecessors(*link);
    return sound;
}

bool UdpQueuePair::on_hello(const Route& from, const UdpHeader& header, Bytes body) {
    const auto hello = UdpGreeting::parse(header, body);
    if (!hello) return false;
    const Address& peer = hello->sender;
    const Route route = route_of(from, header, *hello);

    Greeter& greeter = shared_.greeter;
    if (leaving_ || !greeter.may_connect(*hello)) {
        send_reset(route, header, Status::no_destination);
        return false;
    }
    if (!shared_.challenger.is_cookie(hello->parameters.answers, route, header.from, now_)) {
        send_challenge(route, header);
        return true;
    }
    if (const Status status = hello->verify(greeter, GreetingKind::hello, header.from);
        status != Status::ok) {
        greeter.report_refusal(*hello, status);
        send_reset(route, header, status);
        return false;
    }

    // Our welcome may have been lost. Or our hellos have crossed, and then the link that we began serves
    // both.
    UdpLink* link =
        links_.find(peer.place(), [&](const UdpLink& other) { return other.peer_id() == header.from; });
    if (!link)
        link = links_.find(peer.place(), [&](const UdpLink& other) {
            return other.is_trying(route) && other.peer().same_endpoint(peer);
        });
    if (link) {
        link->on_hello(route, header, *hello);
    } else if (shared_.half_open < max_half_open) {
        UdpLink& added = add_link(peer, std::make_unique<Contact>(route));
        try {
            added.on_hello(route, header, *hello);
        } catch (const std::bad_alloc&) {
            remove_link(added);
            throw;
        }
    }
    return true;
}

// The peer has named our id, so it is there and has had our welcome.
void UdpQueuePair::admit(UdpLink& link) {
    end_predecessors(link);
    if (link.owner || shared_.context.events.on_accept(link, link.peer()))
        link.come_up();
    else
        link.close();
}

// A peer can claim any address, but only its successor receives where another did.
void UdpQueuePair::end_predecessors(const UdpLink& link) {
    const auto outdated = [&](const UdpLink& other) {
        return other.state() == State::up && other.leads_to(link.route()) &&
               is_predecessor(other.peer(), link.peer());
    };
    while (UdpLink* old = links_.find(link.peer().place(), outdated)) old->fail(predecessor_status);
}

void UdpQueuePair::on_trouble(const Route& to, Bytes quoted, Trouble trouble) {
    const auto header = take<UdpHeader>(quoted);
    UdpLink* link = header ? links_.find(header->from) : nullptr;
    // A hello from before the peer started says nothing of the link that has come up since.
    if (link && link->peer_id() == header->to) link->on_trouble(to, header->path, trouble, network_->now());
}

void UdpQueuePair::send_challenge(const Route& to, const UdpHeader& hello, std::uint8_t flags) {
    UdpHeader header{.kind = UdpKind::challenge, .to = hello.from, .sequence = hello.sequence};
    header.add(flags);
    const auto path = static_cast<PathIndex>(hello.path % shared_.context.settings.paths);
    header.set_path(path);
    std::array<std::byte, sizeof(UdpHeader) + sizeof(Challenge)> datagram;
    static_assert(sizeof(Challenge) <= sizeof(UdpGreeting), "a stranger gets no more than it sent");
    MutableBytes output = datagram;
    put(output, header);
    put(output, shared_.challenger.cookie(to, hello.from, now_));
    network_->send(to, path, {datagram});
}

// No larger than any datagram that can cause it.
void UdpQueuePair::send_reset(const Route& to, const UdpHeader& cause, Status status) {
    const UdpHeader reset{.to = cause.from,
                          .from = cause.to,
                          .sequence = static_cast<std::uint32_t>(status),
                          .ack = shared_.context.protocol_version};
    network_->send(to, 0, {bytes_of(reset)});
}

}  // namespace srd::udp
