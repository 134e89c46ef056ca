#include "device/shm/link.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

namespace srd::shm {
namespace {

// Bounds the memory of a queue pair that streams to very many peers.
constexpr unsigned max_wide_rings = 16;
// What one poll copies for a link.
constexpr std::size_t rdma_size = 2 * MiB;

}  // namespace

void ShmLinkContext::watch(const Descriptor& descriptor, ShmLink* link) const {
    epoll_event event{.events = EPOLLIN, .data = {.ptr = link}};
    if (descriptor) checked(::epoll_ctl(poller.get(), EPOLL_CTL_ADD, descriptor.get(), &event), "epoll_ctl");
}

// Closing is not enough while another process holds the same file.
void ShmLinkContext::unwatch(const Descriptor& descriptor) const {
    if (descriptor) ::epoll_ctl(poller.get(), EPOLL_CTL_DEL, descriptor.get(), nullptr);
}

ShmLink::ShmLink(ShmLinkContext& shared, State state, Descriptor socket, const Address& peer,
                 std::uint64_t bell_bit)
    : shared_(shared), state_(state), peer_(peer), bell_bit_(bell_bit), socket_(std::move(socket)) {
    abilities_ = {.packet_size = RingWriter::largest_narrow_packet, .rdma_size = rdma_size};
    shared_.watch(socket_, this);
}

ShmLink::~ShmLink() { ShmLink::close(); }

void ShmLink::watch_listener() {
    const pid_t process = process_at(socket_);
    if (process == 0) return;
    process_.pidfd = open_pidfd(process);
    peer_gone_ = !process_.pidfd && errno == ESRCH;
    if (peer_gone_) ::shutdown(socket_.get(), SHUT_RD);  // which raises an event
    shared_.watch(process_.pidfd, this);
}

void ShmLink::map_segment(const Descriptor& memory, LinkEnd side) {
    segment_ = map_shared_memory(memory, sizeof(SharedSegment));
    SharedSegment& segment = *segment_.as<SharedSegment>();
    const std::size_t other = 1 - side;
    writer_ = RingWriter(segment.rings[side], segment.controls[side]);
    reader_ = RingReader(segment.rings[other], segment.controls[other]);
    own_signals_ = &segment.signals[side];
    peer_signals_ = &segment.signals[other];
    own_slots_ = &segment.write_slots[side];
    peer_slots_ = &segment.write_slots[other];
    own_flags_ = 0;
    signal(Signals::ring_for_packets, true);
}

void ShmLink::meet(const ShmGreeting& greeting, const Descriptor& bell, Descriptor pidfd, bool single_copy) {
    peer_bell_ = map_shared_memory(bell, sizeof(Bell));
    peer_bell_bit_ = greeting.parameters.bell_bit;
    peer_ = greeting.sender;
    process_.id = process_at(socket_);
    process_.window_table = greeting.parameters.window_table;
    abilities_.rdma_read = single_copy && process_.id != 0 && process_.window_table != 0;
    abilities_.rdma_write = abilities_.rdma_read && pidfd;
    shared_.unwatch(process_.pidfd);
    process_.pidfd = std::move(pidfd);
    shared_.watch(process_.pidfd, this);
    state_ = State::awaiting_confirmation;
}

void ShmLink::confirm() {
    state_ = State::up;
    signal(Signals::confirmed, true);
    uncancelled(::send, socket_.get(), "", 1, MSG_NOSIGNAL);
}

bool ShmLink::take_confirmation() {
    if (peer_signals(Signals::confirmed)) state_ = State::up;
    return state_ == State::up;
}

void ShmLink::loop_back(const Descriptor& bell, bool single_copy, std::uint64_t window_table) {
    int ends[2];
    checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends), "socketpair");
    socket_ = Descriptor(ends[0]);
    loop_back_socket_ = Descriptor(ends[1]);
    shared_.watch(socket_, this);

    map_segment(create_shared_memory(sizeof(SharedSegment)), connector);
    SharedSegment& segment = *segment_.as<SharedSegment>();
    reader_ = RingReader(segment.rings[connector], segment.controls[connector]);
    peer_signals_ = own_signals_;
    meet({{peer_}, {bell_bit_, window_table}}, bell, {}, single_copy);
    state_ = State::up;
}

void ShmLink::take_socket_of(ShmLink& other) {
    signal(Signals::closed, true);
    unsent_segment = {};
    shared_.unwatch(socket_);
    shared_.unwatch(other.socket_);
    std::swap(socket_, other.socket_);
    other.close();
    shared_.watch(socket_, this);
}

MutableBytes ShmLink::make_room(std::size_t least, std::size_t most, std::uintptr_t like) {
    // A skew can push the headers into a second line, whose miss a short packet would not make up for.
    const std::size_t skew =
        like && most > RingWriter::largest_narrow_packet ? RingWriter::skew_to_match(like) : 0;
    room_ = {};
    if (!writable()) return {};
    if (most > RingWriter::largest_narrow_packet && !writer_.wide() && shared_.wide_rings < max_wide_rings) {
        writer_.widen();
        ++shared_.wide_rings;
    }
    const MutableBytes room = writer_.reserve(least, most, skew);
    if (room.empty()) [[unlikely]] {
        // The reader must get past a skip record, which no commit has told it of.
        if (peer_signals(Signals::ring_for_packets)) ring_peers_bell();
        wait_for_reader();
    }
    return room;
}

Handover ShmLink::commit(std::size_t size) {
    writer_.commit(size);
    room_ = writer_.clear_room();
    if (std::exchange(last_commit_poll_, shared_.polls) == shared_.polls) writer_.prefetch_ahead();
    ++shared_.stats.shm_packets_sent;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (peer_signals(Signals::ring_for_packets | Signals::closed)) [[unlikely]]
        return heed_signals();
    return Handover::done;
}

Handover ShmLink::heed_signals() {
    if (peer_signals(Signals::ring_for_packets)) ring_peers_bell();
    if (!peer_signals(Signals::closed)) return Handover::done;
    room_ = {};
    return Handover::staged;
}

Ticket ShmLink::take_ticket(Urgency) {
    wait_for_reader();
    return Ticket{writer_.position()};
}

bool ShmLink::delivered(Ticket ticket) {
    if (writer_.consumed(static_cast<std::uint64_t>(ticket))) return true;
    wait_for_reader();
    return false;
}

Window ShmLink::expose(const Slice& memory, Direction direction) {
    if (direction == Direction::read)
        return abilities_.rdma_read ? shared_.read_windows.expose(memory.bytes()) : Window{};
    return abilities_.rdma_write ? write_windows_.expose(*own_slots_, memory.bytes()) : Window{};
}

bool ShmLink::withdraw(const Window& window, Direction direction) {
    if (direction == Direction::write) return write_windows_.withdraw(*own_slots_, window, process_);
    shared_.read_windows.withdraw(window);
    return true;
}

bool ShmLink::start(const Rdma& rdma) {
    if (Hook<Copying>::linked()) return false;
    rdma_ = rdma;
    shared_.copying.push_back(*this);
    return true;
}

void ShmLink::copy(LinkEvents& events) {
    const Status status =
        rdma_.direction == Direction::read ? process_.read(rdma_) : process_.write(rdma_, *peer_slots_);
    if (status == Status::unsupported) abilities_.rdma_read = abilities_.rdma_write = false;
    if (status == Status::ok) ++shared_.stats.shm_single_copies;
    events.on_rdma_done(*this, rdma_.token, status);
}

void ShmLink::close() {
    if (state_ == State::closed) return;
    state_ = State::closed;
    room_ = {};
    if (own_slots_) write_windows_.withdraw_all(*own_slots_, process_);
    shared_.any_closed = true;
    Hook<Copying>::unlink();
    Hook<Ungreeted>::unlink();
    if (writer_.wide()) --shared_.wide_rings;
    if (own_signals_) signal(Signals::closed, true);
    shared_.unwatch(socket_);
    shared_.unwatch(process_.pidfd);
    ::shutdown(socket_.get(), SHUT_RDWR);  // reaches the peer although a forked child holds the socket
}

ShmLink::Drained ShmLink::drain(LinkEvents& events, unsigned budget) {
    Drained result = Drained::nothing;
    while (state_ == State::up) {
        Bytes packet;
        const RingReader::Found found = reader_.next(packet);
        if (found == RingReader::Found::nothing) break;
        if (found == RingReader::Found::corruption) return Drained::corrupt;
        if (result != Drained::nothing) reader_.prefetch_ahead();
        result = Drained::everything;
        if (found == RingReader::Found::packet) {
            ++shared_.stats.shm_packets_received;
            events.on_packet(*this, packet);
        }
        reader_.release();
        if (--budget == 0) {
            result = Drained::budget_spent;
            break;
        }
    }
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (result != Drained::nothing && peer_signals(Signals::ring_for_room)) ring_peers_bell();
    return result;
}

bool ShmLink::peer_is_gone() {
    char wake_up = 0;
    const ssize_t size = uncancelled(::recv, socket_.get(), &wake_up, sizeof wake_up, 0);
    if (size > 0) return false;
    peer_gone_ = size == 0 || (errno != EAGAIN && errno != EINTR) || peer_has_died();
    if (peer_gone_) room_ = {};
    return peer_gone_;
}

void ShmLink::ring_peers_bell() {
    Bell& bell = *peer_bell_.as<Bell>();
    bell.rung.fetch_or(peer_bell_bit_);
    const std::uint32_t sleep = bell.sleep.load();
    if (sleep != 0 && std::exchange(interrupted_sleep_, sleep) != sleep)
        uncancelled(::send, (loop_back_socket_ ? loop_back_socket_ : socket_).get(), "", 1, MSG_NOSIGNAL);
}

void ShmLink::wait_for_reader() {
    if (!Hook<Waiting>::linked()) shared_.waiting.push_back(*this);
}

}  // namespace srd::shm
