#include "local_link.hpp"

#include "base/local_socket.hpp"
#include "host/config.hpp"
#include "memory/sealed_memory.hpp"

namespace efasim {
namespace {

// Silence is counted in checks, so that a process which was stopped itself blames nobody.
constexpr srd::Duration silence_check_interval = 20ms;
constexpr std::size_t packets_per_poll = 64;

// The connector's address, with the descriptor of the rings. Later messages are single bytes.
struct LocalGreeting {
    srd::Address address;
    iovec data{&address, sizeof address};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
    msghdr message{
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

struct LocalLink::Segment {
    Signals signals[2];
    srd::RingControl controls[2];
    alignas(4 * srd::KiB) std::byte rings[2][srd::ring_capacity];
};

LocalLink::LocalLink(const Poller& poller, srd::Descriptor socket)
    : socket_(std::move(socket)),
      watch_(poller, socket_.get()),
      process_(srd::local_socket::credentials_at(socket_).pid) {}

void LocalLink::greet(const srd::Address& own) {
    const srd::Descriptor memory = srd::create_shared_memory(sizeof(Segment));
    map(memory, 0);
    LocalGreeting greeting{own};
    cmsghdr* const rights = CMSG_FIRSTHDR(&greeting.message);
    *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int descriptor = memory.get();
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    srd::checked(::sendmsg(socket_.get(), &greeting.message, MSG_NOSIGNAL), "greeting a peer");
}

void LocalLink::map(const srd::Descriptor& memory, std::size_t side) {
    segment_ = srd::map_sparse_memory(memory, sizeof(Segment));
    Segment& segment = *segment_.as<Segment>();
    ours_ = &segment.signals[side];
    theirs_ = &segment.signals[1 - side];
    writer_ = {segment.rings[side], segment.controls[side]};
    reader_ = {segment.rings[1 - side], segment.controls[1 - side]};
}

// False once the peer has hung up.
bool LocalLink::read_socket(srd::LinkEvents& events) {
    for (;;) {
        LocalGreeting greeting;
        const ssize_t size = ::recvmsg(socket_.get(), &greeting.message, MSG_CMSG_CLOEXEC);
        if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);
        int descriptor = -1;
        if (const cmsghdr* rights = CMSG_FIRSTHDR(&greeting.message);
            rights && rights->cmsg_type == SCM_RIGHTS)
            std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
        const srd::Descriptor memory(descriptor);
        if (ours_) continue;
        map(memory, 1);
        if (size != sizeof greeting.address || !events.on_accept(*this, greeting.address)) return false;
    }
}

bool LocalLink::poll(srd::LinkEvents& events, Time now) {
    const bool readable = watch_.take_readable(), hung_up = readable && !read_socket(events);
    if (!owner) {
        if (hung_up) close();
        return readable;
    }
    if (const srd::Status ending = theirs_->ending.load(); hung_up || ending != srd::Status::ok) {
        drain(events, srd::ring_capacity / srd::cache_line);
        fail(events, srd::status_from_peer(ending == srd::Status::ok ? srd::Status::no_destination : ending));
        return true;
    }
    bool worked = reader_.ready() && drain(events, packets_per_poll);
    if (wants_room_ && writer_.reader_moved()) {
        writer_.note_move();
        silence_ = {};
        wants_room_ = false;
        events.on_advance(*this);
        worked = true;
    }
    if (now < check_at_ || !has_fallen_silent(now)) return worked;
    fail(events, reader_.position() > 0 ? srd::Status::unresponsive : srd::Status::unreachable);
    return true;
}

bool LocalLink::drain(srd::LinkEvents& events, std::size_t budget) {
    using Found = srd::RingReader::Found;
    for (srd::Bytes packet; budget > 0; --budget) {
        const Found found = reader_.next(packet);
        if (found == Found::packet) events.on_packet(*this, packet);
        if (found == Found::corruption) reader_.stop();  // and the peer then times out
        if (found == Found::corruption || found == Found::nothing) break;
        reader_.release();
        silence_ = {};
    }
    wake_peer_for(Signals::room);
    return true;
}

bool LocalLink::has_fallen_silent(Time now) {
    const bool all_read = writer_.consumed(writer_.position());
    const std::uint64_t consumed = segment_.as<Segment>()->controls[ours_ > theirs_].consumed;
    const bool moved = std::exchange(checked_position_, consumed) != consumed;
    silence_ = all_read || moved ? 0s : silence_ + silence_check_interval;
    check_at_ = all_read ? srd::never : now + silence_check_interval;
    const unsigned timeout_ms = Config::current().timeout_ms;
    return timeout_ms > 0 && silence_ >= std::chrono::milliseconds(timeout_ms);
}

Time LocalLink::arm() {
    if (!owner) return srd::never;
    ours_->sleeps_until = Signals::packets | (wants_room_ ? Signals::room : 0);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return reader_.ready() || (wants_room_ && writer_.reader_moved()) ? Time{} : check_at_;
}

void LocalLink::wake_peer_for(std::uint32_t what) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if ((theirs_->sleeps_until.load(std::memory_order_relaxed) & what) && theirs_->sleeps_until.exchange(0))
        ::send(socket_.get(), "", 1, MSG_NOSIGNAL);
}

srd::MutableBytes LocalLink::make_room(std::size_t least, std::size_t most, std::uintptr_t /*like*/) {
    if (closed_ || theirs_->ending.load(std::memory_order_relaxed) != srd::Status::ok) return {};
    if (most > srd::RingWriter::largest_narrow_packet) writer_.widen(srd::wide_ring_capacity);
    if (check_at_ == srd::never) check_at_ = Clock::now() + silence_check_interval;
    const srd::MutableBytes room = writer_.reserve(least, most);
    if (room.empty()) {
        wants_room_ = true;
        wake_peer_for(Signals::packets);  // it may have to get past a record that turns back
    }
    return room;
}

srd::Handover LocalLink::commit(std::size_t size) {
    writer_.commit(size);
    wake_peer_for(Signals::packets);
    return srd::Handover::done;
}

void LocalLink::end(srd::Status for_peer) {
    if (std::exchange(closed_, true)) return;
    if (ours_) ours_->ending = for_peer;
    ::shutdown(socket_.get(), SHUT_RDWR);
}

void LocalLink::fail(srd::LinkEvents& events, srd::Status status) {
    end(srd::Status::remote_abort);
    events.on_failure(*this, status);
}

}  // namespace efasim
