// How a link comes up, what it says of its own, and how it ends.
#include "device/efa/link.hpp"

namespace srd::efa {
namespace {

constexpr std::uint32_t first_generation = 0xefa0;
// A rendezvous registers each piece in turn, so this also bounds what one request pins.
constexpr std::size_t max_rdma_size = 1024 * MiB;
// Below this, copying a message takes about as long as a registration's round of checks and the wait for a
// read. Without a cache, registering costs each side more than copying at any size.
constexpr std::uint32_t least_window_size = MiB;
constexpr Duration first_ask_pause = 100ms;
constexpr Duration longest_ask_pause = 1s;

}  // namespace

void EfaLink::start_connecting() {
    ask_if_due();
    send_owed();
    set_timer();
}

void EfaLink::accept(const EfaHeader& hello, const EfaParameters& theirs) {
    if (state_ == State::ended) return;
    peer_id_ = hello.from;
    accepted_ = true;
    state_ = State::welcoming;
    agree_on_abilities(theirs);
    hear(hello);
    owed_ = EfaKind::welcome;
    send_owed();
}

void EfaLink::turn_away(const EfaHeader& cause, Status status) {
    named_as_ = cause.to;
    peer_id_ = cause.from;
    close(status);
}

EfaParameters EfaLink::own_parameters() const {
    EfaDevice& device = shared_.device;
    const DeviceInfo& info = device.info();
    return {.packet_size = static_cast<std::uint32_t>(shared_.queues.packet_size()),
            .part_id = static_cast<std::uint16_t>(info.part_id),
            .pledge_ms = static_cast<std::uint16_t>(Pledge::term(shared_.context.settings).count()),
            .rdma_size = static_cast<std::uint32_t>(std::min(info.rdma_size, max_rdma_size)),
            .region_qpn = shared_.queues.region_qpn(),
            .flags = static_cast<std::uint16_t>(
                (info.rdma_read ? EfaParameters::reads : 0) | (info.rdma_write ? EfaParameters::writes : 0) |
                (device.region_registrar() ? EfaParameters::serves_regions : 0) |
                (device.strict_domain() ? 0 : EfaParameters::takes_immediates) |
                (shared_.queues.unsolicited_writes() > 0 ? EfaParameters::unsolicited_writes : 0) |
                (shared_.queues.orders_blocks() ? EfaParameters::orders_blocks : 0))};
}

void EfaLink::agree_on_abilities(const EfaParameters& theirs) {
    const EfaParameters ours = own_parameters();
    const std::size_t packet_size = std::min(ours.packet_size, theirs.packet_size);
    // The first generation does RDMA only with its own kind.
    const bool compatible =
        (ours.part_id == first_generation) == (theirs.part_id == first_generation) && theirs.rdma_size > 0;
    const unsigned common = compatible ? ours.flags & theirs.flags : 0;
    trust_.agree_on(std::chrono::milliseconds(theirs.pledge_ms));
    region_qpn_ = theirs.region_qpn;
    // The device refuses an immediate unless both ends agree on whether it takes a receive.
    has_immediates_ = (common & EfaParameters::writes) && (theirs.flags & EfaParameters::takes_immediates) &&
                      !((ours.flags ^ theirs.flags) & EfaParameters::unsolicited_writes);
    abilities_ = {
        .packet_size = std::max(packet_size, guaranteed_packet_size + sizeof(EfaHeader)) - sizeof(EfaHeader),
        .rdma_read = (common & EfaParameters::reads) != 0,
        .rdma_write = (common & EfaParameters::writes) != 0,
        .write_with_immediate = has_immediates_,
        .orders_blocks = (theirs.flags & EfaParameters::orders_blocks) != 0,
        .least_window_size = shared_.device.has_cache() ? least_window_size : UINT32_MAX,
        .rdma_size = std::min(ours.rdma_size, theirs.rdma_size),
        .unregistered_rdma_size = static_cast<std::uint32_t>(shared_.queues.packet_size()),
        .program_regions = (theirs.flags & EfaParameters::serves_regions) != 0,
    };
}

bool EfaLink::on_welcome(const EfaHeader& header, Bytes body) {
    const auto welcome = EfaGreeting::parse(body, Transport::efa);
    const Status status = welcome ? shared_.greeter.verify(GreetingKind::welcome, *welcome,
                                                           bytes_of(EfaBinding{header, shared_.address}))
                                  : Status::bad_response;
    if (status != Status::ok) {
        fail(status);
        return false;
    }
    peer_id_ = header.from;
    agree_on_abilities(welcome->parameters);
    state_ = State::up;
    hear(header);
    owed_.reset();
    advanced_ = true;
    shared_.changed.push_back(*this);
    return true;
}

void EfaLink::hear(const EfaHeader& header) {
    pledge_.hear(static_cast<std::uint8_t>(header.status), shared_.queues.read_at(),
                 shared_.context.settings);
    if (!trust_.hear(static_cast<std::uint8_t>(header.status >> 8))) return;
    confirm();
    if (std::exchange(ask_at_, never) != never) shared_.changed.push_back(*this);
}

void EfaLink::on_notice(const EfaHeader& header, const EfaNotice& notice) {
    hear(header);
    held_back_ = notice.flags & EfaNotice::refuses;
    if (notice.flags & EfaNotice::asks) owe_notice();
    if ((notice.flags & EfaNotice::wants_writes) && !shared_.shelf.holds_writes()) {
        denying_writes_ = !grant_.renew(notice.writes_ended);
        owe_notice();
    }
    // Sends then do the job, until the peer's next notice.
    const bool denied = notice.flags & EfaNotice::denies_writes;
    abilities_.write_with_immediate = has_immediates_ && !denied;
    const bool was_asking = allowance_.asking();
    allowance_.hear(notice.write_limit, denied);
    advanced_ |= was_asking && !allowance_.asking();
    shared_.changed.push_back(*this);
}

EfaNotice EfaLink::make_notice() {
    return {.sender = shared_.address.gid,
            .flags = (asking_ ? EfaNotice::asks : 0) | (refused_.empty() ? 0 : EfaNotice::refuses) |
                     (allowance_.asking() ? EfaNotice::wants_writes : 0) |
                     (std::exchange(denying_writes_, false) ? EfaNotice::denies_writes : 0),
            .writes_ended = allowance_.reported(),
            .write_limit = grant_.limit()};
}

void EfaLink::ask_for_writes() {
    if (!established() || !allowance_.ask_if_due()) return;
    owe_notice();
    send_owed();
}

void EfaLink::knock() {
    if (in_flight_ == 0) owe_notice();
}

void EfaLink::owe_notice() {
    if (established() && !owed_) owed_ = EfaKind::notice;
    shared_.changed.push_back(*this);
}

// A peer may go after its device has acknowledged a question. Only asking again makes the device say so.
void EfaLink::ask_if_due() {
    const bool urgent = state_ == State::connecting || in_doubt();
    if (state_ == State::ended || !(urgent || held_back_ || allowance_.asking())) {
        ask_at_ = never;
        return;
    }
    const Time now = Clock::now();
    if (ask_at_ == never) {
        ask_pause_ = first_ask_pause;
        ask_at_ = urgent ? now : now + ask_pause_;
    }
    if (now < ask_at_) return;
    ask_at_ = now + ask_pause_;
    ask_pause_ = std::min(2 * ask_pause_, longest_ask_pause);
    asking_ = established();
    if (!owed_) owed_ = asking_ ? EfaKind::notice : EfaKind::hello;
}

void EfaLink::send_owed() {
    if (!owed_ || (owed_ != EfaKind::close && own_in_flight_)) return;
    Work* work = shared_.queues.next_free();
    if (!work) return wait_for_work();
    if (asking_ && owed_ == EfaKind::notice) trust_.freshen();
    write_headers(*work, *std::exchange(owed_, std::nullopt));
    stage_packet(*work, 0);
    own_in_flight_ = true;
    asking_ = false;
}

void EfaLink::report() {
    offer_refused();
    ask_if_due();
    send_owed();
    if (owner) raise_events();
    set_timer();
}

void EfaLink::raise_events() {
    const bool kept = has_kept_pledge(), trusted = trust_.covers(acked_at_);
    const Status failure = state_ == State::ended ? status_ : Status::unresponsive;
    while (owner && !doubted_rdma_.empty() && (trusted || kept)) {
        const PoolId token = doubted_rdma_.front();
        doubted_rdma_.erase(doubted_rdma_.begin());
        end_rdma(token, trusted ? Status::ok : failure);
    }

    LinkEvents& events = shared_.context.events;
    if (blocked_ && has_room()) {
        blocked_ = false;
        advanced_ = true;
    }
    if (blocked_) wait_for_work();
    if (owner && std::exchange(advanced_, false)) events.on_advance(*this);

    // Until its RDMA and its loans have ended, the device is still using the program's buffers. And a goodbye
    // may have overtaken the acknowledgement of what the peer took.
    if (!owner || state_ != State::ended || !kept || unended_rdma_ > 0 || !borrowing_.empty() ||
        (in_flight_ > 0 && trust_.covers(never)))
        return;
    events.on_failure(*this, status_);
    owner = nullptr;
}

void EfaLink::set_timer() {
    Time time = std::min(ask_at_, offer_at_);
    if (owner && pledge_.sealed() && !(horizon_ && shared_.queues.has_handled(*horizon_)))
        time = std::min(time, pledge_.until());
    shared_.timers.cancel(*this);
    shared_.timers.ring_by(*this, time);
}

bool EfaLink::has_kept_pledge() {
    if (!pledge_.sealed()) return false;
    if (!horizon_ && Clock::now() >= pledge_.until()) horizon_ = shared_.queues.horizon();
    return horizon_ && shared_.queues.has_handled(*horizon_) && refused_.empty();
}

bool EfaLink::seal() {
    pledge_.seal();
    const bool kept = has_kept_pledge();
    if (!kept) set_timer();
    if (kept && !doubted_rdma_.empty()) shared_.changed.push_back(*this);
    return kept;
}

void EfaLink::on_close(const EfaHeader& header, Bytes body) {
    const Status status = status_from_peer(Status{header.status});
    if (status == Status::feature_mismatch)
        shared_.greeter.report_versions(peer_.place(), header.version, take<std::uint32_t>(body).value_or(0));
    cut_off(status);
    // A goodbye shows that the link lasted as long as the peer's endpoint.
    if (status != Status::no_destination || peer_id_ == LinkId::none) return;
    trust_.settle(never);
    confirm();
}

void EfaLink::close(Status status) {
    owner = nullptr;
    if (state_ != State::ended)
        owed_ = peer_id_ != LinkId::none ? std::optional(EfaKind::close) : std::nullopt;
    fail(status);
}

void EfaLink::cut_off(Status status) {
    pledge_.release();
    fail(status);
}

void EfaLink::fail(Status status) {
    shared_.changed.push_back(*this);
    if (state_ != State::ended) {
        state_ = State::ended;
        status_ = status;
        if (owed_ != EfaKind::close) owed_.reset();
        trust_.settle({});  // our close releases the peer from its pledge
        pledge_.seal();
    }
    has_kept_pledge();  // notes the horizon
}

}  // namespace srd::efa
