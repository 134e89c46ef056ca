#include "rdm/endpoint.hpp"

#include "base/log.hpp"
#include "rdm/address_log.hpp"

namespace srd::rdm {
namespace {

// Unless the link is lossy, and so belongs to Datagrams.
Session& session_of(Link& link) { return *static_cast<Session*>(link.owner); }

}  // namespace

Endpoint::Endpoint(const Settings& settings, const RegionTable& regions, Alarm& alarm, const Options& options)
    : context_(settings, peers_, alarm),
      queue_pairs_(options.open_queue_pairs(
          {.events = *this,
           .settings = settings,
           .stats = context_.stats,
           .activity = context_.activity,
           .open_to_strangers = options.open_to_strangers,
           .datagrams =
               options.datagrams && !options.job_key,  // a lossy link has no handshake to prove a key
           .job_key = options.job_key,
           .protocol_version =
               options.overseer ? std::uint8_t{wire::version | connected_protocol} : wire::version,
           .awaits_services = !options.overseer})),
      shared_(context_, peers_, regions, options.job_key),
      backlog_limit_(options.backlog_limit) {
    context_.guards_regions = options.open_to_strangers && !options.job_key && options.program_chooses_keys;
    context_.datagrams = options.datagrams;
    context_.order = options.order;
    context_.overseer = options.overseer;
}

void Endpoint::start(const Bindings& bindings) {
    Overflow::prepare(context_.spare_overflow);
    context_.reporter.bind(bindings, [this] { return open_operations(); });
    peers_.attach(*bindings.addresses);
    bindings.addresses->observe(*this);
    shared_.receiver.start_sharing();
}

void Endpoint::rebind(const Bindings& bindings) {
    context_.reporter.bind(bindings, [this] { return open_operations(); });
    if (context_.reporter.counts_served())
        sessions_.for_each([](Session& session) { session.revoke_grants(); });
}

void Endpoint::follow_changes() { context_.mirror->catch_up(); }

bool Endpoint::try_catch_up() try {
    catch_up();
    return true;
} catch (const std::exception&) {
    return false;
}

// No fewer than the entries that they may yet make.
std::size_t Endpoint::open_operations() const {
    return shared_.receiver.open_receives() + shared_.requests.size() + shared_.transfers.size() +
           datagrams_.unsent() + unattended_.use_count();
}

std::uint64_t Endpoint::operations_so_far() const {
    const Stats& stats = context_.stats;
    return stats.messages_sent + stats.rma_reads + stats.rma_writes + stats.atomics +
           shared_.receiver.posts() + stats.messages_received;
}

bool Endpoint::any_session(const auto& holds) {
    bool found = false;
    sessions_.for_each([&](Session& session) { found = found || holds(session); });
    return found;
}

// The program's calls.

template <class AnyRequest>
bool Endpoint::send(const AnyRequest& request, std::size_t backlog_limit) {
    catch_up();
    if (rarely(context_.overseer)) require_connection();
    Peer& peer = peers_.at(request.peer);
    context_.reporter.admit();
    if (peer.session && peer.session->sender().try_now<Way::full>(request)) return true;
    if (peer.session && peer.session->sheds_datagrams() && !(request.flags & receipt_levels)) {
        ++context_.stats.datagrams_dropped;
        context_.reporter.transmitted(request.report());
        return true;
    }
    const auto backlog =
        peer.session ? peer.session->sender().backlog(request.kind) : datagrams_.backlog(peer);
    if (backlog && *backlog >= backlog_limit) return false;
    const Faults& faults = context_.settings.faults;
    if (++enqueued_ == faults.status_operation) {
        ++context_.stats.faults_injected;
        context_.reporter.failed(request.report(), Status{faults.status}, peer);
    } else if (!backlog && !connect(peer)) {
        context_.reporter.failed(request.report(), Status::unreachable, peer);
    } else if (peer.session) {
        peer.session->sender().enqueue(request);
    } else {
        datagrams_.send(peer, request);
    }
    return true;
}
template bool Endpoint::send(const Request&, std::size_t);
template bool Endpoint::send(const RemoteRequest&, std::size_t);

void Endpoint::receive(const Request& request) {
    check_peer(request);
    if (const fi_addr_t index = peers_.without_context(request.peer); index != request.peer) [[unlikely]] {
        Request from_any_context = request;
        from_any_context.peer = index;
        return receive(from_any_context);
    }
    if (rarely(context_.overseer) && context_.closing) refuse(FI_ENOTCONN, "the endpoint has been shut down");
    if (request.flags & FI_PEEK) {
        poll(QueuePair::Depth::quick);
        activity().wake_soon();
    }
    shared_.receiver.post(request);
    if (rarely(connection_ == Connection::ended)) shared_.receiver.cancel_all();
}

void Endpoint::post_unattended(const RemoteRequest& request) {
    const Request& message = request;
    try {
        if (request.kind & FI_RECV)
            receive(message);
        else if (request.kind & FI_SEND)
            send(message, SIZE_MAX);
        else
            send(request, SIZE_MAX);
    } catch (const Error& error) {
        context_.reporter.failed(message.report(), error.code());
    } catch (const std::bad_alloc&) {
        context_.reporter.failed(message.report(), FI_ENOMEM);
    }
}

bool Endpoint::cancel(const void* context) {
    activity().wake_soon();
    return shared_.receiver.cancel(context) || datagrams_.cancel(context) || shared_.requests.cancel(context);
}

bool Endpoint::revoke(const MemoryOwner& region) {
    shared_.receiver.revoke(region);
    bool free = shared_.requests.revoke(region);
    free &= shared_.transfers.revoke(region);
    // Closing has forgotten whose memory the links still have.
    if (context_.closing) sessions_.for_each([&](Session& session) { free &= session.recall(); });
    return free;
}

bool Endpoint::abandon(std::uint64_t directions) {
    if (directions & FI_SEND) {
        shared_.requests.disown();
        datagrams_.disown();
    }
    if (directions & FI_RECV) shared_.receiver.disown();
    bool free = true;
    sessions_.for_each([&](Session& session) { free &= session.abandon(directions); });
    return free;
}

void Endpoint::on_insert(fi_addr_t index, const Address&) { shared_.receiver.watch_again(index); }

void Endpoint::on_remove(fi_addr_t, const Address& address) {
    peers_.for_each_at(address.place(), [&](Peer& peer) {
        if (peer.session) peer.session->revoke_grants();
        for (auto [other, end] = standby_.equal_range(&peer); other != end; ++other)
            other->second->revoke_grants();
    });
    if (peers_.has_implicit()) activity().wake_soon();
}

// Connections.

void Endpoint::require_connection() {
    if (connection_ != Connection::up || context_.closing || !peers_.at(0).session)
        refuse(FI_ENOTCONN, connection_ == Connection::none ? "the endpoint is not connected yet"
                                                            : "the connection has been shut down");
}

void Endpoint::notify(const Name& name, wire::Notice notice, Bytes data) {
    Peer* const peer = peers_.meet(name);
    if (!peer) refuse(FI_ENOSPC, "too many connections are waiting");
    if (!peer->session && !connect(*peer)) {
        peers_.forget_if_unused(*peer);
        refuse(FI_EHOSTUNREACH, "the domain's device cannot reach ", name.first.place());
    }
    peer->session->notify(notice, data);
}

void Endpoint::hang_up(const Address& address) {
    peers_.for_each_at(address.place(), [&](Peer& peer) {
        // A server may have got the place of its passive endpoint.
        if (peer.session && !peer.inserted() && peer.address.same_endpoint(address)) peer.session->hang_up();
    });
}

void Endpoint::set_disconnected() {
    connection_ = Connection::ended;
    shared_.receiver.cancel_all();
}

// Sessions.

// False if no device can reach the peer.
bool Endpoint::connect(Peer& peer) {
    sessions_.reserve();  // first, since the link may be one that the peer has begun to use
    Link* const link = queue_pairs_.connect(peers_.name_of(peer));
    if (link) {
        adopt_or_close(peer, *link);
    } else {
        context_.reporter.explain(peer, [](const Gid&) { return Trouble::no_interface; });
        context_.reporter.tell_of_failure(peer, Status::unreachable);
    }
    return link;
}

bool Endpoint::on_accept(Link& link, const Address& address) {
    Peer* peer = nullptr;
    try {
        if (!try_catch_up()) throw std::bad_alloc();
        const Name name(address, link.peers_alternates());
        InlineVector<Gid, Name::max_addresses> proved;
        for (const Gid& gid : name.addresses()) {
            if (!name.alternates.empty() && link.leads_to({gid, address.qpn})) proved.push_back(gid);
        }
        if ((peer = peers_.meet(name, proved)))
            adopt(*peer, link);
        else
            log::warn("refused ", address.place(), ": too many peers are not in the address vector");
        return peer;
    } catch (const std::bad_alloc&) {
        if (peer) peers_.forget_if_unused(*peer);
        throw;
    }
}

void Endpoint::adopt(Peer& peer, Link& link) {
    context_.reporter.forget_explanation();
    if (link.abilities().lossy) return datagrams_.add(peer, link);
    sessions_.reserve();
    Session*& place = peer.session ? standby_.emplace(&peer, nullptr)->second : peer.session;
    place = &sessions_.create(shared_, peer, link);
    ++peer.links;
}

void Endpoint::adopt_or_close(Peer& peer, Link& link) try {
    adopt(peer, link);
} catch (const std::bad_alloc&) {
    link.close();
    throw;
}

bool Endpoint::give_turns() {
    List<Channel> turn;
    turn.append(context_.awake);
    while (Channel* channel = turn.pop_front()) {
        Session& session = Session::of(*channel);
        session.take_turn();
        if (session.failed()) retire(session);
    }
    return true;
}

// Later requests take the peer's other session, or a new one.
void Endpoint::retire(Session& session) {
    Peer& peer = session.peer();
    if (peer.session == &session) peer.session = nullptr;
    for (auto [other, end] = standby_.equal_range(&peer); other != end;) {
        if (!peer.session && !other->second->failed()) peer.session = other->second;
        other = other->second == &session || other->second == peer.session ? standby_.erase(other)
                                                                           : std::next(other);
    }
    if (!session.ended()) return;
    const Status status = session.failure();
    const bool may_live = session.peer_may_live();
    sessions_.destroy(session);
    if (--peer.links == 0 && !context_.closing) on_last_link_ended(peer, status, may_live);
    peers_.forget_if_unused(peer);
}

void Endpoint::on_last_link_ended(Peer& peer, Status status, bool may_live) {
    if (context_.overseer) return context_.overseer->on_lost(peer, status);
    bool awaited = shared_.receiver.awaits(peer);
    peers_.for_each_sibling(peer, [&](const Peer& other) { awaited = awaited && other.links == 0; });
    if (awaited)
        may_live ? shared_.receiver.watch_again(peer.index) : shared_.receiver.fail_directed(peer, status);
}

// Only a link can tell whether the peer of a directed receive lives. False if there is no memory for one.
bool Endpoint::watch(fi_addr_t index) try {
    Peer* const peer = peers_.find(index);
    if (peer && peer->links == 0 && !connect(*peer))
        shared_.receiver.fail_directed(*peer, Status::unreachable);
    return true;
} catch (const std::exception&) {
    return false;
}

// The devices' events.

bool Endpoint::on_packet(Link& link, Bytes packet) {
    if (!try_catch_up()) [[unlikely]]
        return link.abilities().lossy;
    if (!link.abilities().lossy) [[likely]]
        return session_of(link).on_packet(packet);
    datagrams_.on_packet(link, packet);
    return true;
}

unsigned Endpoint::on_ring(Link& link, RingReader& ring, std::size_t span) {
    return session_of(link).on_ring(ring, span);
}

void Endpoint::on_advance(Link& link) {
    closing_.on_advance();
    link.abilities().lossy ? datagrams_.on_advance(link) : session_of(link).on_advance();
}

void Endpoint::on_alive(Link& link) {
    if (!link.abilities().lossy) session_of(link).on_alive();
}

void Endpoint::on_rdma_done(Link& link, PoolId token, Status status) {
    session_of(link).on_rdma_done(token, status);
}

bool Endpoint::on_immediate(Link& link, const Immediate& immediate) {
    return link.abilities().lossy || (try_catch_up() && session_of(link).on_immediate(immediate));
}

void Endpoint::on_failure(Link& link, Status status) {
    if (link.abilities().lossy) return datagrams_.on_failure(link, status);
    Session& session = session_of(link);
    session.on_failure(status);
    retire(session);
}

void Endpoint::on_declined(const QueuePair& by, Link& link) try {
    Session& session = session_of(link);
    Peer& peer = session.peer();
    // When hellos cross, a spare link is declined. A receive is then watched through the one that stays.
    const bool needed =
        !session.failed() && (!session.sender().idle() || (peer.links == 1 && session.depends_on_peer()));
    Link* const other = needed ? queue_pairs_.connect(peers_.name_of(peer), &by) : nullptr;
    if (other && !other->abilities().lossy) return session.move_to(*other);
    if (other) {
        adopt_or_close(peer, *other);
        session.sender().reroute([&](const Request& request) { datagrams_.send(peer, request); });
    }
    on_failure(link, Status::unreachable);
} catch (const std::exception&) {
    on_failure(link, Status::internal_error);
}

// Progress.

// Open MPI spins in a blocking send without yielding, and the peer may be waiting for this core. So about 20
// µs of polls that find nothing give it up. One that reads the network takes far longer than one that does
// not.
bool Endpoint::idled_long() {
    resume_peers();
    const bool slow =
        std::ranges::any_of(queue_pairs_, [](const auto& pair) { return pair->polls_descriptor(); });
    idleness_ += slow ? 16 : 1;
    if (idleness_ < 1024) return false;
    idleness_ = 0;
    return true;
}

Time Endpoint::arm() {
    Time time = never;
    for (const auto& pair : queue_pairs_) time = std::min(time, pair->arm());
    return time;
}

// Those that were stopped because the program left its queue unread.
void Endpoint::resume_peers() {
    const CompletionQueue* const queue = context_.reporter.receive_queue();
    if (context_.withholding == 0 || (queue && !queue->has_thinned())) return;
    for (Inbox& inbox : shared_.receiver.throttling()) inbox.adjust_throttle();
}

void Endpoint::tick() {
    resume_peers();
    if (context_.closing)
        tick_closing();
    else
        shared_.receiver.tick([this](fi_addr_t index) { return watch(index); });
    sessions_.for_each([](Session& session) { session.tick(); });
    if (context_.overseer && !context_.closing) context_.overseer->tick(tick_interval());
}

bool Endpoint::depends_on_peers() {
    const bool waits = shared_.receiver.wants_tick() || (context_.overseer && context_.overseer->waits());
    return (waits && !context_.closing) ||
           any_session([](Session& session) { return session.depends_on_peer(); });
}

Time Endpoint::sweep(Time now) {
    const bool trims = housekeeping_.is_time_to_trim(operations_so_far());
    if (trims) Housekeeping::return_to_kernel(trim(), *context_.deferred);
    if (peers_.has_implicit() && context_.settings.timeout > 0s) {
        housekeeping_.check_strangers(now, context_.settings.timeout, [this] {
            bool any = false;
            sessions_.for_each([&](Session& session) { any |= session.check_on_stranger(); });
            return any;
        });
    } else {
        housekeeping_.forget_strangers();
    }
    return std::min(housekeeping_.next_check(),
                    trims && !context_.reporter.is_swollen() ? never : now + Housekeeping::interval);
}

std::size_t Endpoint::trim() {
    return shared_.receiver.trim() + shared_.requests.trim() + shared_.transfers.trim() + datagrams_.trim() +
           sessions_.trim() + context_.stashes.trim() + context_.reporter.trim();
}

// Closing.

void Endpoint::begin_closing() {
    context_.closing = true;
    context_.reporter.fall_silent();
    shared_.receiver.stop_sharing();
    sessions_.for_each([](Session& session) { session.begin_closing(); });
}

void Endpoint::tick_closing() {
    const bool left_to_links =
        !any_session([](Session& session) { return session.sender().owes_delivery(); });
    // Or peers that go on asking could keep the links from ever being drained.
    if (left_to_links) sessions_.for_each([](Session& session) { session.stop_taking(); });
    const bool held = std::exchange(context_.injects_wait_for_memory, false);
    if (held && closing_.stage() == Closing::Stage::saying_farewell) closing_.on_held();
    closing_.tick(context_.settings, shared_.requests.size() + datagrams_.unsent(), left_to_links);
    if (closing_.stage() != Closing::Stage::saying_farewell) return;
    sessions_.for_each([](Session& session) { session.say_farewell(); });
    try {
        shared_.requests.copy_kept_injects();
    } catch (const std::bad_alloc&) {  // the next tick goes on
        closing_.on_held();
    }
}

bool Endpoint::owes_delivery() {
    if (closing_.stage() == Closing::Stage::given_up) return false;
    return any_session([](Session& session) { return session.owes_delivery(); }) || datagrams_.unsent() > 0 ||
           !std::ranges::all_of(queue_pairs_, [](const auto& pair) { return pair->drained(); });
}

void Endpoint::say_goodbye() {
    closing_.on_goodbye();
    sessions_.for_each([&](Session& session) {
        session.on_failure(Status::flushed);
        retire(session);
    });
    datagrams_.end_all(Status::flushed);
    for (const auto& pair : queue_pairs_) pair->say_goodbye();
}

// Being watched.

void Endpoint::note_time(Time now) {
    ages_.operations.note(operations_so_far(), now);
    ages_.receives.note(shared_.receiver.posts(), now);
    ages_.messages.note(context_.stats.unexpected_messages, now);
}

Snapshot Endpoint::snapshot(std::size_t oldest) {
    const Time now = Clock::now();
    note_time(now);
    Snapshot snapshot{to_string(address().place()), static_cast<std::uint64_t>(now.time_since_epoch() / 1ns),
                      activity().polls()};
    for (const auto& [name, value] : stat_fields())
        snapshot.counters.push_back({name, context_.stats.*value});
    for (const auto& [cause, count] : context_.reporter.error_counts())
        snapshot.errors.push_back({cause.second, static_cast<int>(cause.first), count});
    Census census(ages_, peers_, oldest);
    sessions_.for_each([&](Session& session) { session.describe(census); });
    datagrams_.describe(census);
    shared_.receiver.describe(census);
    census.fill(snapshot, now);
    return snapshot;
}

}  // namespace srd::rdm
