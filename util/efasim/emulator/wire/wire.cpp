#include "wire.hpp"

#include "device/udp/open.hpp"
#include "emulator/report.hpp"

namespace efasim {
namespace {

bool takes_link_down(const Fault& fault) { return fault.kind == Fault::Kind::link_down; }

srd::Settings wire_settings(std::uint16_t qpn) {
    const Config& config = Config::current();
    srd::Settings settings;
    settings.timeout = std::chrono::milliseconds(config.timeout_ms);
    settings.paths = 1;  // the command has no descriptors to spare for us
    settings.faults.loss = config.loss;
    settings.faults.reordering = config.reorder;
    settings.faults.seed = config.seed + (std::uint64_t{config.host} << 48) + (std::uint64_t{qpn} << 32);
    return settings;
}

// The wire has no qkeys, and nobody knows a QPN before it exists.
std::unique_ptr<srd::QueuePair> open_software_srd(srd::QueuePairContext context, const srd::Place& place) {
    context.open_to_strangers = true;
    context.awaits_services = false;
    context.protocol_version = wire_version;
    return srd::udp::open_queue_pair(context, place, place.gid);
}

// Each user and network namespace has a loopback address of its own, and they do not meet.
bool are_apart(const srd::Place& one, const srd::Place& other) {
    constexpr std::uint8_t loopback = 127;
    return one.gid != other.gid && (one.gid[12] == loopback || other.gid[12] == loopback);
}

}  // namespace

Wire::Wire(Poller& poller, DeviceId device, const Ledger::DeviceState& state, std::uint16_t qpn)
    : poller_(poller),
      state_(state),
      qpn_(qpn),
      place_(place_of(device, qpn)),
      settings_(wire_settings(qpn)),
      initiator_(*this, ~settings_.faults.seed),
      local_(poller, place_),
      network_(open_software_srd({*this, settings_, stats_, poller.activity()}, place_)),
      network_watch_(poller, network_->descriptor()) {}

void Wire::attach(WireOwner& owner) {
    initiator_.serve(owner);
    target_.serve(&owner);
}

bool Wire::service(Time now) {
    if (state_.removed && !said_goodbye_ && goodbye_at_ == srd::never) leave();
    bool busy = initiator_.run_timers(now);
    if (is_down() && goodbye_at_ == srd::never && !said_goodbye_) return false;
    busy |= local_.poll(*this, now);
    busy |= initiator_.copy_borrowed();
    if (goodbye_at_ != srd::never && (goodbye_at_ <= now || settled())) say_goodbye();
    return poll_network(now) || busy;
}

bool Wire::poll_network(Time now) {
    using Depth = srd::QueuePair::Depth;
    const bool readable = network_watch_.take_readable();
    if (!readable && now < network_due_) return false;
    const bool worked =
        network_->poll(readable || !network_->polls_descriptor() ? Depth::thorough : Depth::quick);
    network_due_ = network_->arm();
    if (worked) poller_.expect_more(now);
    return worked;
}

Time Wire::arm() {
    return is_down() ? initiator_.deadline() : std::min({local_.arm(), network_due_, initiator_.deadline()});
}

bool Wire::settled() const {
    const auto owed = [](const auto& entry) { return !entry.second.notices.empty(); };
    return network_->drained() && !initiator_.has_datagrams() && std::ranges::none_of(peers_, owed);
}

void Wire::leave() {
    initiator_.cancel();
    target_.serve(nullptr);
    if (!said_goodbye_) goodbye_at_ = Clock::now() + patience;
}

void Wire::say_goodbye() {
    said_goodbye_ = true;
    goodbye_at_ = srd::never;
    for (const auto& [link, peer] : peers_) initiator_.on_failure(peer, Status::flushed);
    local_.say_goodbye();
    network_->say_goodbye();
    network_due_ = {};
    routes_.clear();
    peers_.clear();
}

void Wire::close_in_child() const {
    local_.close_in_child();
    ::close(network_->descriptor());
}

Peer& Wire::peer_at(const srd::Place& place) {
    if (const auto found = routes_.find(place); found != routes_.end()) return *found->second;
    srd::Link* link = local_.connect(place);
    if (!link) {
        link = network_->connect(srd::address_at(place));
        network_due_ = {};
    }
    return link->owner ? *static_cast<Peer*>(link->owner) : add_peer(*link, place);
}

Peer& Wire::add_peer(srd::Link& link, const srd::Place& place) {
    Peer& peer = peers_.try_emplace(&link, Peer{place, link, local_.process_at(link)}).first->second;
    link.owner = &peer;
    routes_.try_emplace(place, &peer);
    return peer;
}

// The three kinds of output take turns, so that a long transfer holds up neither of the others.
void Wire::transmit(Peer& peer) try {
    for (bool moved = true; moved;) {
        moved = peer.send_notice();
        moved |= target_.send_read_data(peer);
        moved |= initiator_.send_request(peer);
    }
    if (peer.process == 0) network_due_ = {};
} catch (const std::exception& error) {
    give_up(error);
}

bool Wire::on_accept(srd::Link& link, const srd::Address& address) {
    if (are_apart(address.place(), place_)) return false;
    add_peer(link, address.place());
    return true;
}

bool Wire::on_packet(srd::Link& link, Bytes bytes) {
    Peer& peer = *static_cast<Peer*>(link.owner);
    const auto packet = srd::take<Packet>(bytes);
    const auto fragment = packet ? Fragment::parse(*packet, bytes, peer.process) : std::nullopt;
    if (!packet || !fragment || packet->kind == Packet::Kind::probe) return true;
    peer.has_answered = true;
    if (packet->kind == Packet::Kind::request) {
        target_.on_request(peer, *packet, *fragment);
        transmit(peer);
    } else {
        or_give_up([&] { initiator_.on_answer(peer, *packet, *fragment); });
    }
    return true;
}

void Wire::on_failure(srd::Link& link, Status status) try {
    const Peer& peer = *static_cast<Peer*>(link.owner);
    initiator_.on_failure(peer, explain(peer, status));
    if (const auto route = routes_.find(peer.place); route != routes_.end() && route->second == &peer)
        routes_.erase(route);
    peers_.erase(&link);
} catch (const std::exception& error) {
    give_up(error);
}

// Gives the status that a device would have, and tells the user of a cause that lies with the emulator.
Status Wire::explain(const Peer& peer, Status status) {
    if (!peer.has_answered && peer.process == 0 && are_apart(peer.place, place_)) {
        advise(Advice::interface,
               "a peer is on another machine or in another network namespace, or is another "
               "user's. Give each launch --iface, with an interface that reaches the other");
        return Status::unreachable;
    }
    if (status != Status::unresponsive && status != Status::unreachable) return status;
    if (std::ranges::none_of(Config::current().faults(), takes_link_down))
        advise(Advice::timeout, "a peer has been silent for ", Config::current().timeout_ms,
               " ms. Its device stops with its process, so for a peer in a debugger give this launch "
               "--timeout-ms 0");
    // A new link does not know that the peer once answered.
    if (status == Status::unresponsive) fallen_silent_.insert(peer.place);
    return fallen_silent_.contains(peer.place) ? Status::unresponsive : status;
}

}  // namespace efasim
