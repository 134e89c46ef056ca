#include "device/udp/socket_set.hpp"

#include <sys/epoll.h>
#include <sys/syscall.h>

#include "device/udp/wire.hpp"

namespace srd::udp {
namespace {

constexpr int tries_for_common_port = 64;
constexpr unsigned reads_before_idle = 1024;
constexpr unsigned polls_per_look_at_idle = 32;
// Each datagram for a watched socket costs the kernel a wake-up, which is wasted while the program polls.
constexpr unsigned polls_before_unwatching = 256;

}  // namespace

SocketSet::SocketSet(std::span<const Interface> addresses, std::uint16_t port, PortRange ports,
                     std::uint8_t dscp)
    : poller_(checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {
    for (int tries = 1; members_.size() < addresses.size();) {
        const Interface& address = addresses[members_.size()];
        const Route own({address.gid, members_.empty() ? port : place().qpn},
                        static_cast<std::uint8_t>(members_.size()));
        try {
            members_.push_back(
                {std::make_unique<Socket>(own, ports, Socket::working_offload(), dscp, address)});
        } catch (const Error& error) {
            if (error.code() != FI_EADDRINUSE || members_.empty() || port != 0 ||
                ++tries > tries_for_common_port)
                throw;
            members_.clear();
        }
    }
    for (Member& member : members_) checked(watch(member, true) ? 0 : -1, "epoll_ctl");
}

// A detour is better than nothing: the kernel may know a way that our source address does not suggest.
std::vector<Way> SocketSet::ways_to(const Place& to) const {
    std::vector<Way> ways;
    for (const Member& member : members_) {
        for (const Way& way : member.socket->ways_to(to)) ways.push_back(way);
    }
    const auto is_detour = [](const Way& way) { return way.reach == Way::Reach::detour; };
    if (!std::ranges::all_of(ways, is_detour))
        std::erase_if(ways, is_detour);
    else if (!ways.empty())
        ways.resize(1);
    return ways;
}

Network::Sent SocketSet::send(const Route& to, PathIndex path, const Train& train) {
    Member& member = members_[to.socket];
    member.has_sent = true;
    member.reads_left = reads_before_idle;  // since the answer comes there
    return member.socket->send(to, path, train);
}

bool SocketSet::receive(DatagramEvents& events, bool thorough) {
    if (++polls_since_sleep_ % polls_per_look_at_idle == 0 || thorough) find_readable();
    bool received = false;
    for (std::size_t index = 0; index < members_.size(); ++index) {
        Member& member = members_[index];
        if (member.reads_left == 0 && index != latest_) continue;
        if (!thorough && polls_since_sleep_ > polls_before_unwatching) watch(member, false);
        if (member.socket->receive(events, thorough)) {
            received = true;
            if (index != latest_) members_[std::exchange(latest_, index)].reads_left = reads_before_idle;
        } else if (index != latest_ && (member.reads_left > 1 || member.socket->use_only_descriptor())) {
            --member.reads_left;
        }
    }
    return received;
}

void SocketSet::find_readable() {
    std::array<pollfd, max_listings> sockets;
    for (std::size_t index = 0; index < members_.size(); ++index) {
        const bool idle = members_[index].reads_left == 0 && index != latest_;
        sockets[index] = {idle ? members_[index].socket->descriptor() : -1, POLLIN, 0};
    }
    timespec at_once{};
    if (::syscall(SYS_ppoll, sockets.data(), members_.size(), &at_once, nullptr, 0) <= 0) return;
    for (std::size_t index = 0; index < members_.size(); ++index) {
        if (sockets[index].revents) members_[index].reads_left = reads_before_idle;
    }
}

void SocketSet::expect_refusals() {
    for (Member& member : members_) {
        if (!member.has_sent) continue;
        member.socket->expect_refusals();
        member.reads_left = std::max(member.reads_left, 1U);
    }
}

void SocketSet::trim() {
    for (const Member& member : members_) member.socket->trim();
}

bool SocketSet::use_only_descriptor() {
    polls_since_sleep_ = 0;
    bool all = true;
    for (Member& member : members_) all &= member.socket->use_only_descriptor() && watch(member, true);
    return all;
}

bool SocketSet::watch(Member& member, bool wanted) {
    epoll_event event{.events = EPOLLIN};
    if (member.watched != wanted && ::epoll_ctl(poller_.get(), wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL,
                                                member.socket->descriptor(), &event) == 0)
        member.watched = wanted;
    return member.watched == wanted;
}

}  // namespace srd::udp
