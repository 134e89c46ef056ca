// How links begin and end. The connector sends a hello with the rings, the acceptor answers with a
// welcome, and the connector confirms. Whatever goes wrong before that, nothing has been written, and the
// peers meet over the network instead.
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/log.hpp"
#include "device/shm/queue_pair.hpp"

namespace srd::shm {
namespace {

using State = ShmLink::State;

constexpr Duration greeting_pause = 2ms;

// The pidfd comes last, if at all.
Descriptor take_pidfd(ReceivedGreeting& received, std::size_t required) {
    if (received.descriptors.size() < required) refuse(FI_EINVAL, "the peer's greeting lacks its memory");
    return received.descriptors.size() > required ? std::move(received.descriptors[required]) : Descriptor();
}

}  // namespace

Link* ShmQueuePair::connect(const Name& name) {
    const Address& peer = name.first;
    if (peer.host != address_.host) return nullptr;
    ShmLink* link = nullptr;
    try {
        if (peer.same_endpoint(address_)) {
            link = &add_link(State::awaiting_welcome, {}, address_);
            link->loop_back(bell_memory_, context_.settings.single_copy, window_table());
        } else if (Call call = connect_to(peer.place()); call.socket || call.busy) {
            link = &add_link(State::awaiting_welcome, std::move(call.socket), peer);
            link->unsent_segment = create_shared_memory(sizeof(SharedSegment));
            link->map_segment(link->unsent_segment, connector);
            greet(*link);
            if (link->socket()) link->watch_listener();
        }
        return link;
    } catch (const std::exception& error) {
        if (link) link->close();
        log::warn("no shared memory with ", peer.place(), ": ", error.what());
        return nullptr;
    }
}

void ShmQueuePair::say_goodbye() {
    stop_listening();
    for (const auto& [place, link] : links_) link->close();
}

void ShmQueuePair::stop_listening() {
    shared_.unwatch(listener_);
    ::shutdown(listener_.get(), SHUT_RDWR);  // refuses peers although a forked child holds the socket
    listener_ = {};
}

ShmLink& ShmQueuePair::add_link(State state, Descriptor socket, const Address& peer) {
    const std::size_t group = links_made_++ % bell_groups_.size();
    const auto entry = links_.emplace(
        peer.place(), std::make_unique<ShmLink>(shared_, state, std::move(socket), peer, 1ULL << group));
    ShmLink& link = *entry->second;
    link.entry = entry;
    bell_groups_[group].push_back(link);
    return link;
}

// After a greeting has said who that is.
void ShmQueuePair::file_under_peer(ShmLink& link) {
    auto node = links_.extract(link.entry);
    node.key() = link.peer().place();
    link.entry = links_.insert(std::move(node));
}

bool ShmQueuePair::handle_descriptors() {
    epoll_event events[32];
    const int count = uncancelled(::epoll_wait, shared_.poller.get(), events, std::size(events), 0);
    const std::span ready(events, std::max(count, 0));
    if (!ready.empty()) bell_.wake_up();
    // Hellos before welcomes, so that peers who connect to each other at once can settle on one link.
    for (const epoll_event& event : ready) {
        if (!event.data.ptr) accept_link();
    }
    for (const epoll_event& event : ready) {
        if (event.data.ptr) handle_event(*static_cast<ShmLink*>(event.data.ptr));
    }
    return !ready.empty();
}

void ShmQueuePair::accept_link() {
    try {
        while (Descriptor socket = accept_from(listener_))
            handle_event(add_link(State::awaiting_hello, std::move(socket), {}));
    } catch (const std::exception& error) {
        turn_away_callers();
        log::warn("a peer on this host may have to use the network: ", error.what());
    }
}

// Otherwise the listener would stay readable, and those in its queue would wait in vain.
void ShmQueuePair::turn_away_callers() try {
    spare_ = {};
    while (accept_from(listener_)) continue;
    spare_ = duplicate(bell_memory_);
} catch (const std::exception&) {
    stop_listening();
}

void ShmQueuePair::handle_event(ShmLink& link) {
    if (link.state() == State::closed || link.failure()) return;
    if (link.state() == State::awaiting_confirmation) return handle_confirmation(link);
    if (link.state() == State::up) {
        if (link.peer_is_gone()) drain_and_fail(link, Status::no_destination);
        return;
    }
    try {
        std::optional<ReceivedGreeting> received = receive_greeting(link.socket());
        if (!received) return link.peer_has_died() ? fail(link, Status::no_destination) : void();
        // The network will tell both sides why, and count it.
        const bool hello = link.state() == State::awaiting_hello;
        const Status status = greeter_.verify(hello ? GreetingKind::hello : GreetingKind::welcome,
                                              received->greeting, bytes_of(address_at(address_.place())));
        if (status != Status::ok)
            refuse(FI_EACCES, received->greeting.sender.place(), ": ", describe(status).cause);
        hello ? handle_hello(link, *received) : handle_welcome(link, *received);
    } catch (const Error& error) {
        const bool hung_up = error.code() == FI_ECONNRESET || error.code() == EPIPE;
        log::write_parts(hung_up ? log::Level::info : log::Level::warning,
                         "a shared-memory link was not made: ", error.what());
        fail(link, link.peer_has_died() ? Status::no_destination : Status::unsupported);
    } catch (const std::bad_alloc&) {
        fail(link, Status::unsupported);
    }
}

void ShmQueuePair::handle_hello(ShmLink& accepted, ReceivedGreeting& hello) {
    const Address& peer = hello.greeting.sender;
    if (!greeter_.may_connect(hello.greeting))
        refuse(FI_EACCES, to_string(peer.place()), " does not know our qkey");
    Descriptor pidfd = take_pidfd(hello, 2);

    // When both sides connect at once, the one with the higher address gives way.
    ShmLink* link = &accepted;
    for (auto [at, end] = links_.equal_range(peer.place()); at != end; ++at) {
        ShmLink& own = *at->second;
        if (own.state() != State::awaiting_welcome || !own.peer().same_endpoint(peer)) continue;
        if (peer.place() < address_.place()) link = &own;
    }
    try {
        if (link != &accepted) link->take_socket_of(accepted);
        link->map_segment(hello.descriptors[1], acceptor);
        link->meet(hello.greeting, hello.descriptors[0], std::move(pidfd), context_.settings.single_copy);
        file_under_peer(*link);
        if (!link->owner && !context_.events.on_accept(*link, peer)) return link->close();
        greet(*link);
    } catch (...) {
        fail(*link, Status::unsupported);
        throw;
    }
}

void ShmQueuePair::handle_welcome(ShmLink& link, ReceivedGreeting& welcome) {
    Descriptor pidfd = take_pidfd(welcome, 1);
    link.meet(welcome.greeting, welcome.descriptors[0], std::move(pidfd), context_.settings.single_copy);
    file_under_peer(link);
    link.confirm();
    end_predecessors(link.peer());
    context_.events.on_advance(link);
}

void ShmQueuePair::handle_confirmation(ShmLink& link) {
    const bool gone = link.peer_is_gone();  // first, since it takes the byte that follows the confirmation
    if (!link.take_confirmation()) return gone ? fail(link, Status::unsupported) : void();
    if (!gone) end_predecessors(link.peer());
    context_.events.on_advance(link);
    drain(link);  // the peer may have rung already
}

void ShmQueuePair::greet(ShmLink& link) {
    if (!link.socket()) return put_off(link);  // for as long as the backlog is full, as if it was silent
    std::vector<int> descriptors{bell_memory_.get()};
    if (link.unsent_segment) descriptors.push_back(link.unsent_segment.get());
    if (own_process_) descriptors.push_back(own_process_.get());
    const GreetingKind kind =
        link.state() == State::awaiting_welcome ? GreetingKind::hello : GreetingKind::welcome;
    const ShmGreeting greeting =
        greeter_.sign(kind, link.peer(), ShmParameters{link.bell_bit(), window_table(), alternates_},
                      bytes_of(address_at(link.peer().place())));
    if (send_greeting(link.socket(), {.greeting = greeting}, descriptors)) {
        link.unsent_segment = {};
        ungreeted_.remove(link);
    } else if (!link.Hook<Ungreeted>::linked()) {
        put_off(link);
    } else if (Clock::now() > link.greet_by) {
        refuse(FI_EMFILE, "too many descriptors are in flight; raise ulimit -n");
    }
}

// When a whole job connects at once, the kernel wants some connections and greetings taken before it queues
// more.
void ShmQueuePair::put_off(ShmLink& link) {
    const Duration timeout = context_.settings.timeout;
    link.greet_by = Clock::now() + (timeout > 0s ? timeout / 2 : 5s);
    if (!link.Hook<Ungreeted>::linked()) ungreeted_.push_back(link);
    shared_.has_chores = true;
}

void ShmQueuePair::call_again(ShmLink& link) {
    Call call = connect_to(link.peer().place());
    if (!call.socket && !call.busy) refuse(FI_ECONNREFUSED, "it has stopped listening");
    if (!call.socket) return;
    link.take_socket(std::move(call.socket));
    link.watch_listener();
}

void ShmQueuePair::greet_again() {
    if (Clock::now() < greet_again_at_) return;
    for (ShmLink& link : ungreeted_) {
        try {
            if (!link.socket()) call_again(link);
            greet(link);
        } catch (const std::exception& error) {
            fail(link, Status::unsupported);
            log::warn("no shared memory with ", link.peer().place(), ": ", error.what());
        }
    }
    greet_again_at_ = Clock::now() + greeting_pause;
}

// A predecessor's socket can outlive it in a forked child.
void ShmQueuePair::end_predecessors(const Address& proved) {
    // An event may add a link, and so change what follows the last of these.
    for (auto at = links_.lower_bound(proved.place()); at != links_.end() && at->first == proved.place();
         ++at) {
        ShmLink& link = *at->second;
        if (link.state() == State::up && is_predecessor(link.peer(), proved))
            drain_and_fail(link, predecessor_status);
    }
}

void ShmQueuePair::drain_and_fail(ShmLink& link, Status status) {
    stop_polling(link);
    link.Hook<InBellGroup>::unlink();
    link.begin_failing(status);
    try_to_fail(link);
}

// What the peer wrote before it went still counts, and so does what it read. False if it must be tried again.
bool ShmQueuePair::try_to_fail(ShmLink& link) {
    const ShmLink::Drained result = link.drain(context_.events, ring_capacity / cache_line);
    if (result == ShmLink::Drained::refused || !link.shut_windows()) {
        link.revisit();
        return result == ShmLink::Drained::everything;
    }
    if (result != ShmLink::Drained::corrupt && link.state() == State::up) context_.events.on_advance(link);
    fail(link, *link.failure());
    return true;
}

void ShmQueuePair::fail(ShmLink& link, Status status) {
    if (link.state() == State::closed) return;
    link.close();
    if (!link.owner) return;
    if (status == Status::unsupported) return context_.events.on_declined(*this, link);
    context_.events.on_failure(link, status);
}

std::uint64_t ShmQueuePair::window_table() const {
    return context_.settings.single_copy ? shared_.read_windows.address() : 0;
}

}  // namespace srd::shm
