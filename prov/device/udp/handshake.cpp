// How a link begins and ends.
//
//   hello      ->                answers no challenge, and the acceptor keeps nothing
//              <-  challenge
//   hello      ->                answers it, and proves the job key
//              <-  welcome       answers the hello's own challenge, and proves the job key
//   anything   ->                names the acceptor's id, so that a replayed hello gets no further
#include "device/udp/link.hpp"

namespace srd::udp {
namespace {

// A peer that is merely slow to start should not cost a socket for every path.
constexpr unsigned tries_on_first_path = 6;

}  // namespace

void UdpLink::start_connecting() {
    send_greeting(UdpKind::hello);
    expect_answer(shared_.network.now());
    mark_dirty();
}

bool UdpLink::on_challenge(Bytes body, Time now) {
    const auto challenge = take<Challenge>(body);
    if (!challenge || !body.empty()) return false;
    if (state_ == State::connecting && std::exchange(peers_challenge_, *challenge) != *challenge) {
        send_greeting(UdpKind::hello);
        expect_answer(now);
    }
    return true;
}

void UdpLink::on_hello(const Place& route, const UdpHeader& header, const UdpGreeting& hello) {
    if (state_ == State::connecting) {
        route_ = route;
        learn(header, hello);
        enter(State::accepting);
        expect_answer(shared_.network.now());
    }
    if (state_ != State::accepting && state_ != State::up) return;
    answer_path_ = header.path;
    peers_challenge_ = hello.parameters.asks;
    send_greeting(UdpKind::welcome);
}

bool UdpLink::on_welcome(const UdpHeader& header, Bytes body, Time now) {
    const auto welcome = parse_greeting(header, body);
    if (!welcome || welcome->parameters.answers != shared_.challenger.nonce(id_)) return false;
    if (state_ == State::connecting) {
        const Status status = shared_.greeter.verify(GreetingKind::welcome, *welcome, bytes_of(header.from));
        if (status != Status::ok) {
            fail(status);
            return false;
        }
        learn(header, *welcome);
        come_up();
    }
    if (state_ == State::up) ack_at_ = now;
    return true;
}

void UdpLink::learn(const UdpHeader& header, const UdpGreeting& greeting) {
    const Terms& terms = greeting.parameters;
    peer_id_ = header.from;
    peer_.qkey = greeting.sender.qkey;
    agreed_size_ = static_cast<std::uint16_t>(
        std::clamp(std::min<std::size_t>(shared_.network.datagram_size(route_), terms.datagram_size),
                   min_datagram_size, max_datagram_size));
    answer_path_ = static_cast<PathIndex>(header.path % shared_.context.settings.paths);
    history_ = {.receive_window = terms.receive_window, .datagram_size = agreed_size_, .path = answer_path_};
    abilities_.packet_size = agreed_size_ - packet_overhead;
}

void UdpLink::come_up() {
    // No data of ours has built a queue yet, so this may be the only sight of the bare round trip.
    if (tries_ == 0) history_.round_trip.sample(shared_.network.now() - (probe_at_ - probe_interval_));
    enter(State::up);
    abilities_.leads_elsewhere = route_ != peer_.place();
    probe_at_ = never;
    silence_ = {};
    advanced_ = true;
}

void UdpLink::enter(State state) {
    shared_.half_open += (state == State::accepting) - (state_ == State::accepting);
    shared_.closing += (state == State::closing) - (state_ == State::closing);
    state_ = state;
    tries_ = 0;
    mark_dirty();
}

// Every other try is from the first port, the only one that is sure to hear an answer.
void UdpLink::repeat_handshake() {
    if (++tries_ > tries_on_first_path) answer_path_ = tries_ % 2 == 0 ? 0 : tries_ / 2;
    if (state_ == State::connecting) send_greeting(UdpKind::hello);
    if (state_ == State::accepting) send_greeting(UdpKind::welcome);
    if (state_ == State::closing) send_close();
}

void UdpLink::send_greeting(UdpKind kind) {
    const Network& network = shared_.network;
    const Terms terms{.datagram_size = static_cast<std::uint32_t>(network.datagram_size(route_)),
                      .receive_window = static_cast<std::uint32_t>(network.receive_window()),
                      .asks = shared_.challenger.nonce(id_),
                      .answers = peers_challenge_};
    const GreetingKind signed_as = kind == UdpKind::hello ? GreetingKind::hello : GreetingKind::welcome;
    send_control(make_header(kind), bytes_of(shared_.greeter.sign(signed_as, peer_, terms, bytes_of(id_))));
}

void UdpLink::on_refusal(PathIndex path) {
    // A NAT or a firewall refuses the source ports that it has not seen, so only the first can tell.
    if (!(proven_paths_ >> path & 1)) {
        answer_path_ = 0;
        if (state_ == State::up) send_ack();
        return;
    }
    const bool awaited = peer_.qkey == Address::any_qkey && shared_.context.awaits_services;
    if (state_ != State::connecting || !awaited) fail(Status::no_destination);
}

void UdpLink::on_ending(const UdpHeader& header, Time now) {
    const auto status = static_cast<Status>(header.sequence);
    if (state_ == State::up && header.kind == UdpKind::close) on_ack(header, {}, now);
    if (state_ == State::accepting && owner && header.kind == UdpKind::reset &&
        status == Status::remote_abort) {
        // We took an old hello for one that had crossed ours.
        peer_id_ = ConnectionId::none;
        peers_challenge_ = Challenge::none;
        return enter(State::connecting);
    }
    if (status == Status::feature_mismatch && header.kind == UdpKind::reset)
        shared_.greeter.report_versions(route_, header.version, header.ack);
    fail(status_from_peer(status));
}

void UdpLink::close(Status status) {
    owner = nullptr;
    if (state_ == State::connecting) enter(State::ended);
    if (state_ != State::up && state_ != State::accepting) return;
    enter(State::closing);
    close_status_ = status;
    silence_ = {};
    answer_path_ = 0;
    send_close();
    expect_answer(shared_.network.now());
}

void UdpLink::abort(Status status) {
    void* const told = owner;
    close(status);
    owner = told;
    report_failure(status);
}

void UdpLink::fail(Status status) {
    report_advance();
    // A peer that was only suspended learns of this as soon as it wakes.
    if (status == Status::unresponsive && state_ == State::up) {
        close_status_ = Status::remote_abort;
        send_close();
    }
    enter(State::ended);
    report_failure(status);
}

void UdpLink::report_failure(Status status) {
    if (owner) shared_.context.events.on_failure(*this, status);
    owner = nullptr;
}

// It carries the last ack, without which the peer would fail a send that has arrived.
void UdpLink::send_close() {
    UdpHeader header = make_header(UdpKind::close);
    header.sequence = static_cast<std::uint32_t>(close_status_);
    send_control(header);
}

}  // namespace srd::udp
