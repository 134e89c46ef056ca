#include "device/udp/contact.hpp"

namespace srd::udp {
namespace {

// About 7 ms, after which each silence doubles their number.
constexpr unsigned tries_of_best_alone = 3;
// Once the likely ones have refused, the others get this long. A VPN's address may be silent for ever.
constexpr Duration patience_after_refusal = 1s;

bool is_refusal(Trouble trouble) {
    return trouble == Trouble::refused || trouble == Trouble::another_endpoint;
}

}  // namespace

Contact::Contact(const Network& network, const Name& peer) {
    for (const Gid& gid : peer.addresses()) {
        // With no qkey, another host that has one of the further addresses could answer.
        if (gid != peer.first.gid && peer.first.qkey == Address::any_qkey) continue;
        for (const Way& way : network.ways_to({gid, peer.first.qpn})) attempts_.push_back({way});
    }
    std::ranges::stable_sort(attempts_, {},
                             [](const Attempt& it) { return std::pair(it.way.stays_here, it.way.reach); });
}

Contact::Attempt* Contact::find(const Route& from) {
    const auto found = std::ranges::find(attempts_, std::pair(from.gid, from.socket), [](const Attempt& it) {
        return std::pair(it.way.route.gid, it.way.route.socket);
    });
    return found != attempts_.end() ? &*found : attempts_.size() == 1 ? &first() : nullptr;
}

bool Contact::includes(const Place& place) const {
    return std::ranges::any_of(attempts_, [&](const Attempt& it) { return Place(it.way.route) == place; });
}

Contact::Attempt* Contact::take_due() {
    for (Attempt& attempt : std::span(attempts_).first(begun_)) {
        if (std::exchange(attempt.due, false)) return &attempt;
    }
    return nullptr;
}

void Contact::repeat(unsigned tries) {
    if (tries >= tries_of_best_alone) begun_ = std::min(2 * begun_, attempts_.size());
    for (Attempt& attempt : attempts_) attempt.due = true;
}

bool Contact::on_challenge(Attempt& attempt, Challenge challenge) {
    refused_at_ = never;
    attempt.trouble = Trouble::silent;
    return std::exchange(attempt.challenge, challenge) != challenge && (attempt.due = true);
}

void Contact::on_trouble(Attempt& attempt, Trouble trouble, Time now) {
    const bool is_elsewhere = !first().way.stays_here;
    attempt.trouble =
        is_refusal(trouble) && attempt.way.stays_here && is_elsewhere ? Trouble::own_address : trouble;
    if (&attempt == &attempts_[begun_ - 1] && begun_ < attempts_.size()) ++begun_;

    const auto is_open = [](const Attempt& it) {
        return !it.way.stays_here && !is_refusal(it.trouble) && it.trouble != Trouble::no_route;
    };
    const auto is_promising = [&](const Attempt& it) {
        return is_open(it) &&
               (it.way.reach == Way::Reach::on_subnet || it.challenge != Challenge::none || &it == &first());
    };
    if (std::ranges::none_of(attempts_, is_refusal, &Attempt::trouble) ||
        std::ranges::any_of(attempts_, is_promising))
        return;
    refused_at_ =
        std::min(refused_at_, std::ranges::any_of(attempts_, is_open) ? now + patience_after_refusal : now);
}

Trouble Contact::trouble_at(const Gid& gid) const {
    const auto found = std::ranges::find(attempts_, gid, [](const Attempt& it) { return it.way.route.gid; });
    if (found == attempts_.end()) return Trouble::no_interface;
    return found < attempts_.begin() + static_cast<std::ptrdiff_t>(begun_) ? found->trouble : Trouble::none;
}

}  // namespace srd::udp
