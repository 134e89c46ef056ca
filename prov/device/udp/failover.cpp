// How a link learns which of its routes work, and moves to one that does.
#include "device/udp/link.hpp"

namespace srd::udp {

bool UdpLink::leads_to(const Place& place) const {
    return rails_ ? rails_->has_reached(place) : Place(answer_route_) == place;
}

Trouble UdpLink::trouble_at(const Gid& gid) const {
    if (contact_ && peer_id_ == ConnectionId::none) return contact_->trouble_at(gid);
    return rails_ ? rails_->trouble_at(gid) : gid == answer_route_.gid ? trouble_ : Trouble::none;
}

void UdpLink::on_trouble(const Route& to, PathIndex path, Trouble trouble, Time now) {
    // A NAT or a firewall refuses the source ports that it has not seen, so only the first can tell.
    if (trouble == Trouble::refused && !(proven_paths_ >> path & 1)) {
        answer_path_ = 0;
        if (state_ == State::up) send_bare_ack();
    } else if (state_ == State::connecting) {
        const bool awaited = peer_.qkey == Address::any_qkey && shared_.context.awaits_services;
        on_vain_hello(to, trouble == Trouble::refused && awaited ? Trouble::not_listening : trouble, now);
    } else if (trouble == Trouble::refused && (!rails_ || state_ != State::up)) {
        fail(Status::no_destination);
    } else {
        note_trouble(to, trouble, now);
    }
}

void UdpLink::note_trouble(const Route& to, Trouble trouble, Time now) {
    trouble_ = trouble;
    if (!rails_) return;
    rails_->on_trouble(to, trouble, now, shared_.context.stats.udp_rail_failures);
    mark_dirty();
}

bool UdpLink::on_rail_probe(const Route& from, UdpHeader header, Bytes body) {
    if (body.size() != sizeof(Challenge)) return false;
    const std::uint32_t rail = header.sequence;
    header = make_header(UdpKind::rail_echo);
    header.sequence = rail;
    if (state_ == State::up) send_control(from, 0, header, body);
    return true;
}

// The cookie shows that the peer receives there, so that it cannot turn our stream on another host.
bool UdpLink::on_rail_echo(const UdpHeader& header, Bytes body, Time now) {
    const auto cookie = take<Challenge>(body);
    if (!cookie || !body.empty() || !rails_ || header.sequence >= rails_->size()) return false;
    const auto rail = static_cast<RailIndex>(header.sequence);
    if (!shared_.challenger.is_cookie(*cookie, (*rails_)[rail].route, id_, now)) return false;
    rails_->on_echo(rail, now);
    if (sending_) sending_->window.review_rails(now);
    return true;
}

void UdpLink::tend_rails(Time now) {
    Rails& rails = *rails_;
    if (rails.peer_is_gone(now)) return fail(Status::no_destination);
    const RailSet probed = rails.begin_round(now, shared_.context.stats.udp_rail_failures);
    for (std::size_t rail = 0; probed.any() && rail < rails.size(); ++rail) {
        if (!probed[rail]) continue;
        UdpHeader header = make_header(UdpKind::rail_probe);
        header.sequence = static_cast<std::uint32_t>(rail);
        const Route& to = rails[rail].route;
        const Trouble trouble =
            send_control(to, 0, header, bytes_of(shared_.challenger.cookie(to, id_, now)));
        if (trouble != Trouble::none) rails[rail].trouble = trouble;
    }
    if (!rails.take_change()) return;
    const Rail& leader = rails[rails.leader()];
    history_.round_trip = leader.round_trip;
    if (sending_) sending_->window.on_rails_changed(rails.up(), now);
    if (std::exchange(agreed_size_, leader.datagram_size) != leader.datagram_size)
        set_datagram_size(agreed_size_, now);
}

}  // namespace srd::udp
