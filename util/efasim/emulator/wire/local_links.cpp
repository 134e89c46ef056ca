#include "local_links.hpp"

#include "base/local_socket.hpp"
#include "base/log.hpp"
#include "packet.hpp"

namespace efasim {
namespace {

srd::local_socket::Name name_of(const srd::Place& place) {
    return srd::local_socket::Name(srd::concat("efasim/", +wire_version, '/', place));
}

}  // namespace

LocalLinks::Listener::Listener(const Poller& poller, const srd::Place& place)
    : socket(srd::local_socket::listen_at(name_of(place), SOCK_SEQPACKET, SOMAXCONN)),
      watch(poller, socket.get()) {}

// A child that has been spawned holds the socket until its exec.
LocalLinks::Listener::~Listener() { ::shutdown(socket.get(), SHUT_RDWR); }

LocalLinks::LocalLinks(const Poller& poller, const srd::Place& place)
    : poller_(poller), place_(place), listener_(std::in_place, poller, place) {}

LocalLink* LocalLinks::connect(const srd::Place& peer) try {
    srd::Descriptor socket = srd::local_socket::open(SOCK_SEQPACKET);
    const srd::local_socket::Name name = name_of(peer);
    if (::connect(socket.get(), name.get(), name.length) != 0 || !srd::local_socket::same_user(socket))
        return nullptr;
    std::list<LocalLink> made;
    made.emplace_back(poller_, std::move(socket)).greet(srd::address_at(place_));
    links_.splice(links_.end(), made);
    return &links_.back();
} catch (const srd::Error&) {
    return nullptr;
}

bool LocalLinks::poll(srd::LinkEvents& events, Time now) {
    bool worked = listener_ && listener_->watch.take_readable();
    // Peers then try again, and find only the network.
    const auto stop_listening = [&](const srd::Error& error) {
        srd::log::info("local peers will use UDP: ", error.what());
        listener_.reset();
    };
    try {
        while (srd::Descriptor socket =
                   worked ? srd::local_socket::accept_from(listener_->socket) : srd::Descriptor())
            links_.emplace_back(poller_, std::move(socket));
    } catch (const srd::Error& error) {
        stop_listening(error);
    }
    for (auto link = links_.begin(); link != links_.end();) {
        try {
            worked |= link->poll(events, now);
        } catch (const srd::Error& error) {
            if (link->owner) throw;
            stop_listening(error);
            link->close();
        }
        link = link->is_closed() ? links_.erase(link) : std::next(link);
    }
    return worked;
}

Time LocalLinks::arm() {
    Time next = srd::never;
    for (LocalLink& link : links_) next = std::min(next, link.arm());
    return next;
}

void LocalLinks::say_goodbye() {
    listener_.reset();
    links_.clear();
}

void LocalLinks::close_in_child() const {
    if (listener_) ::close(listener_->socket.get());
    for (const LocalLink& link : links_) ::close(link.descriptor());
}

pid_t LocalLinks::process_at(const srd::Link& link) const {
    const auto found =
        std::find_if(links_.rbegin(), links_.rend(), [&](const LocalLink& own) { return &own == &link; });
    return found == links_.rend() ? 0 : found->process();
}

}  // namespace efasim
