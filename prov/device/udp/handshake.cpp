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
    send_hellos();
    expect_answer(shared_.network.now());
    mark_dirty();
}

void UdpLink::send_hellos() {
    while (Contact::Attempt* attempt = contact_->take_due()) {
        const Trouble trouble = send_greeting(UdpKind::hello, attempt->way.route, attempt->challenge,
                                              contact_->number_of(*attempt));
        if (trouble != Trouble::none) contact_->on_trouble(*attempt, trouble, shared_.network.now());
    }
}

void UdpLink::on_vain_hello(const Route& to, Trouble trouble, Time now) {
    Contact::Attempt* const attempt = contact_->find(to);
    if (!attempt) return;
    contact_->on_trouble(*attempt, trouble, now);
    send_hellos();
    mark_dirty();
    if (contact_->refused_at() <= now) fail(Status::no_destination);
}

bool UdpLink::on_challenge(const UdpHeader& header, Bytes body, Time now) {
    const auto challenge = take<Challenge>(body);
    if (!challenge || !body.empty()) return false;
    Contact::Attempt* const attempt =
        state_ == State::connecting ? contact_->numbered(header.sequence) : nullptr;
    if (attempt && contact_->on_challenge(*attempt, *challenge)) {
        send_hellos();
        expect_answer(now);
    }
    return true;
}

void UdpLink::on_hello(const Route& route, const UdpHeader& header, const UdpGreeting& hello) {
    if (state_ == State::connecting) {
        learn(route, header, hello);
        enter(State::accepting);
        expect_answer(shared_.network.now());
    }
    if (state_ != State::accepting && state_ != State::up) return;
    answer_path_ = header.path;
    if (contact_) {
        contact_->peers_nonce = hello.parameters.asks;
        contact_->peers_attempt = header.sequence;
    }
    send_greeting(UdpKind::welcome, answer_route_, hello.parameters.asks, header.sequence);
}

bool UdpLink::on_welcome(const UdpHeader& header, Bytes body, Time now) {
    const auto welcome = UdpGreeting::parse(header, body);
    if (!welcome || welcome->parameters.answers != shared_.challenger.nonce(id_)) return false;
    if (state_ == State::connecting) {
        const Contact::Attempt* const attempt = contact_->numbered(header.sequence);
        if (!attempt) return false;
        const Status status = welcome->verify(shared_.greeter, GreetingKind::welcome, header.from);
        if (status != Status::ok) {
            fail(status);
            return false;
        }
        learn(attempt->way.route, header, *welcome);
        come_up();
    }
    if (state_ == State::up) ack_at_ = now;
    return true;
}

// It changes nothing if memory runs out.
void UdpLink::learn(const Route& route, const UdpHeader& header, const UdpGreeting& greeting) {
    rails_ = Rails::find(shared_.network, route, shared_.listings, greeting.listings);
    const Terms& terms = greeting.parameters;
    answer_route_ = route;
    peer_id_ = header.from;
    peer_.qkey = greeting.sender.qkey;
    contact_->peers_alternates = name_of(greeting.sender, greeting.listings).alternates;
    agreed_size_ = static_cast<std::uint16_t>(
        std::clamp(std::min<std::size_t>(shared_.network.datagram_size(route), terms.datagram_size),
                   min_datagram_size, max_datagram_size));
    if (rails_) (*rails_)[0].datagram_size = agreed_size_;
    answer_path_ = static_cast<PathIndex>(header.path % shared_.context.settings.paths);
    history_ = {.receive_window = terms.receive_window, .datagram_size = agreed_size_, .path = answer_path_};
    abilities_.packet_size = agreed_size_ - packet_overhead;
}

void UdpLink::come_up() {
    // No data of ours has built a queue yet, so this may be the only sight of the bare round trip.
    if (tries_ == 0) history_.round_trip.sample(shared_.network.now() - (probe_at_ - probe_interval_));
    if (rails_) (*rails_)[0].round_trip = history_.round_trip;
    enter(State::up);
    contact_.reset();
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
    if (state_ == State::connecting) {
        contact_->repeat(tries_);
        send_hellos();
    }
    if (state_ == State::accepting)
        trouble_ =
            send_greeting(UdpKind::welcome, answer_route_, contact_->peers_nonce, contact_->peers_attempt);
    if (state_ == State::closing) send_close();
}

Trouble UdpLink::send_greeting(UdpKind kind, const Route& to, Challenge answer, std::uint32_t attempt) {
    const Network& network = shared_.network;
    const Terms terms{.datagram_size = static_cast<std::uint32_t>(network.datagram_size(to)),
                      .receive_window = static_cast<std::uint32_t>(network.receive_window()),
                      .asks = shared_.challenger.nonce(id_),
                      .answers = answer};
    const GreetingKind signed_as = kind == UdpKind::hello ? GreetingKind::hello : GreetingKind::welcome;
    UdpGreeting::Binding binding;
    std::array<std::byte, sizeof(UdpGreeting)> body;
    MutableBytes rest = body;
    put(rest,
        shared_.greeter.sign(signed_as, peer_, terms, UdpGreeting::bind(binding, id_, shared_.listings)));
    put_bytes(rest, std::as_bytes(std::span(shared_.listings)));
    UdpHeader header = make_header(kind);
    header.sequence = attempt;
    return send_control(to, answer_path_, header, {body.data(), rest.data()});
}

void UdpLink::on_ending(const Route& from, const UdpHeader& header, Time now) {
    const auto status = static_cast<Status>(header.sequence);
    if (state_ == State::up && header.kind == UdpKind::close) on_ack(header, {}, now);
    if (state_ == State::accepting && owner && header.kind == UdpKind::reset &&
        status == Status::remote_abort) {
        // We took an old hello for one that had crossed ours.
        peer_id_ = ConnectionId::none;
        return enter(State::connecting);
    }
    if (state_ == State::connecting && status == Status::no_destination)
        return on_vain_hello(from, Trouble::another_endpoint, now);
    if (status == Status::feature_mismatch && header.kind == UdpKind::reset)
        shared_.greeter.report_versions(answer_route_, header.version, header.ack);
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
    for (std::size_t rail = 0; rails_ && rail < rails_->size(); ++rail) {
        const Route& to = (*rails_)[rail].route;
        if (rails_->up()[rail] && to != answer_route_) send_control(to, 0, header, {});
    }
}

}  // namespace srd::udp
