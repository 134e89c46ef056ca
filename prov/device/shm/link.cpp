#include "device/shm/link.hpp"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "memory/accelerator.hpp"

namespace srd::shm {
namespace {

// These bound the memory of a queue pair that streams to many peers. Its first rings get their whole
// capacity, and more of them fill the caches together.
constexpr unsigned max_wide_rings = 16, max_whole_rings = 2;
// What one poll copies for a link.
constexpr std::size_t rdma_size = 2 * MiB;
// A seal is rare and must not be wrong, so it has a wider margin still.
constexpr Duration sealing_time = 10 * settling_time;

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
    abilities_ = {
        .packet_size = RingWriter::largest_packet - cache_line, .rdma_size = rdma_size, .sees_death = true};
    lane_ = &own_lane_;
    own_lane_.packets_sent = &shared_.stats.shm_packets_sent;
    shared_.watch(socket_, this);
}

// Only a queue pair that is destroyed before it has drained can have to wait here.
ShmLink::~ShmLink() {
    ShmLink::close();
    while (!shut_windows()) pause_for(100us);
    shared_.ipc_windows.erase(this);
    shared_.ipc_readers.erase(this);
}

void ShmLink::watch_listener() {
    const pid_t process = process_at(socket_);
    if (process == 0) return;
    process_.pidfd = open_pidfd(process);
    peer_gone_ = !process_.pidfd && errno == ESRCH;
    if (peer_gone_) ::shutdown(socket_.get(), SHUT_RD);  // which raises an event
    shared_.watch(process_.pidfd, this);
}

void ShmLink::map_segment(const Descriptor& memory, LinkEnd side) {
    segment_ = map_sparse_memory(memory, sizeof(SharedSegment));
    SharedSegment& segment = *segment_.as<SharedSegment>();
    const std::size_t other = 1 - side;
    writer() = RingWriter(segment.rings[side], segment.controls[side]);
    reader_ = RingReader(segment.rings[other], segment.controls[other]);
    own_signals_ = &segment.signals[side];
    peer_signals_ = &segment.signals[other];
    own_slots_ = &segment.write_slots[side];
    peer_slots_ = &segment.write_slots[other];
    own_flags_ = 0;
    signal(Signals::ring_for_packets, true);
    signal(Signals::closed, seal_.has_value());
    revoke_grants();  // which gives this segment our epoch
}

void ShmLink::meet(const ShmGreeting& greeting, const Descriptor& bell, Descriptor pidfd, bool single_copy) {
    peer_bell_ = map_shared_memory(bell, sizeof(Bell));
    own_lane_.peer_signals = &peer_signals_->flags;
    peer_bell_bit_ = greeting.parameters.bell_bit;
    peer_ = greeting.sender;
    peers_alternates_ = greeting.parameters.alternates;
    process_.id = process_at(socket_);
    process_.window_table = single_copy ? greeting.parameters.window_table : 0;
    abilities_.rdma_read = process_.id != 0 && process_.window_table != 0;
    abilities_.rdma_write = abilities_.rdma_read && pidfd && shared_.allows_writes;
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

void ShmLink::take_socket(Descriptor socket) {
    socket_ = std::move(socket);
    shared_.watch(socket_, this);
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
    const std::size_t skew = like && most >= long_payload_size ? RingWriter::skew_to_match(like) : 0;
    if (!writable()) {
        writer().forget_room();
        return {};
    }
    if (most >= long_payload_size) {
        carried_bulk_ = true;
        if (!writer().wide() && shared_.wide_rings < max_wide_rings) {
            writer().widen(shared_.wide_rings < max_whole_rings ? ring_capacity : wide_ring_capacity);
            shared_.wide.push_back(*this);
            ++shared_.wide_rings;
        }
    }
    const MutableBytes room = writer().reserve(least, most, skew);
    if (room.empty()) [[unlikely]] {
        // The reader must get past a skip record, which no commit has told it of.
        if (peer_signals(Signals::ring_for_packets)) ring_peers_bell();
        wait_for_reader();
    }
    return room;
}

void ShmLink::narrow_if_idle() {
    if (std::exchange(carried_bulk_, false) || !writer().consumed(writer().position())) return;
    const MutableBytes spare = writer().narrow();
    const auto start = reinterpret_cast<std::uintptr_t>(spare.data());
    const MutableBytes pages = spare.subspan(round_up(start, page_size()) - start);
    ::madvise(pages.data(), pages.size() / page_size() * page_size(), MADV_REMOVE);
    Hook<Wide>::unlink();
    --shared_.wide_rings;
}

Handover ShmLink::commit(std::size_t size) {
    writer().commit(size);
    return own_lane_.after_commit() ? heed_signals() : Handover::done;
}

Handover ShmLink::heed_signals() {
    if (peer_signals(Signals::ring_for_packets)) ring_peers_bell();
    if (!peer_signals(Signals::closed)) return Handover::done;
    close_lane();
    return Handover::staged;
}

void ShmLink::close_lane() {
    writer().forget_room();
    own_lane_.regions = {};
}

void ShmLink::grant(std::uint64_t key, const Region& region) {
    if (writable() && !seal_)
        grants_given_.offer(loop_back_socket_ ? loop_back_socket_ : socket_, key, region);
}

void ShmLink::revoke_grants() {
    if (own_signals_) grants_given_.revoke_all(*own_signals_);
}

Ticket ShmLink::take_ticket(Urgency) {
    wait_for_reader();
    return Ticket{writer().position()};
}

bool ShmLink::delivered(Ticket ticket) {
    if (writer().consumed(static_cast<std::uint64_t>(ticket))) return true;
    wait_for_reader();
    return false;
}

bool ShmLink::shares(const Slice& memory) const {
    return memory.accelerator() && memory.accelerator()->ipc() && process_.window_table != 0;
}

Window ShmLink::expose(const Slice& memory, Direction direction) {
    if (memory.accelerator()) return direction == Direction::read ? expose_by_ipc(memory) : Window{};
    if (direction == Direction::read)
        return abilities_.rdma_read ? shared_.read_windows.expose(memory.bytes()) : Window{};
    return abilities_.rdma_write && writable() ? write_windows_.expose(*own_slots_, memory.bytes())
                                               : Window{};
}

bool ShmLink::withdraw(const Window& window, Direction direction) {
    if (direction == Direction::write) return write_windows_.withdraw(*own_slots_, window, process_);
    if (is_ipc_window(window))
        shared_.ipc_windows.at(this).withdraw(window);
    else
        shared_.read_windows.withdraw(window);
    return true;
}

bool ShmLink::shut_windows() {
    if (const auto windows = shared_.ipc_windows.find(this); windows != shared_.ipc_windows.end())
        windows->second.withdraw_all();
    const auto reader = shared_.ipc_readers.find(this);
    return (!own_slots_ || write_windows_.withdraw_all(*own_slots_, process_)) &&
           (reader == shared_.ipc_readers.end() || reader->second.is_still());
}

IpcSlots& ShmLink::ipc_slots_beside(const Signals* signals) const {
    SharedSegment& segment = *segment_.as<SharedSegment>();
    return segment.ipc_slots[signals - segment.signals];
}

Window ShmLink::expose_by_ipc(const Slice& memory) try {
    if (!shares(memory)) return {};
    IpcWindows& windows = shared_.ipc_windows.try_emplace(this, ipc_slots_beside(own_signals_)).first->second;
    return windows.expose(*memory.accelerator()->ipc(), memory.bytes());
} catch (const std::bad_alloc&) {
    return {};
}

bool ShmLink::start(const Rdma& rdma) {
    if (Hook<Copying>::linked()) return false;
    rdma_ = rdma;
    shared_.copying.push_back(*this);
    return true;
}

bool ShmLink::copy(LinkEvents& events) {
    const std::optional<Status> status =
        rdma_.local.accelerator() || is_ipc_window(rdma_.remote) ? read_by_ipc() : copy_across();
    if (status)
        events.on_rdma_done(*this, rdma_.token, *status);
    else
        shared_.copying.push_back(*this);
    return status.has_value();
}

// Between host memory and an accelerator's, packets do the job.
std::optional<Status> ShmLink::read_by_ipc() try {
    if (rdma_.direction != Direction::read || !shares(rdma_.local) || !is_ipc_window(rdma_.remote))
        return Status::remote_access;
    IpcReader& reader =
        shared_.ipc_readers.try_emplace(this, ipc_slots_beside(peer_signals_), process_.id == ::getpid())
            .first->second;
    const std::optional<Status> status = reader.read(rdma_);
    if (status == Status::ok) ++shared_.stats.shm_ipc_copies;
    return status;
} catch (const std::bad_alloc&) {
    return Status::local_access;
}

Status ShmLink::copy_across() {
    const Status status =
        rdma_.direction == Direction::read ? process_.read(rdma_) : process_.write(rdma_, *peer_slots_);
    if (status == Status::unsupported) abilities_.rdma_read = abilities_.rdma_write = false;
    if (status == Status::ok) ++shared_.stats.shm_single_copies;
    return status;
}

// A commit that gives Handover::done has not seen the signal, however long it was stopped before it looked.
// So its record was on its way when the signal went up, and is in the ring once that has settled.
bool ShmLink::seal() {
    if (!seal_) {
        signal(Signals::closed, true);
        revoke_grants();
        seal_ = Seal{Clock::now() + sealing_time, reader_.position() + ring_capacity};
    }
    if (Clock::now() >= seal_->settles_at) {
        const bool readable = state_ == State::up ||
                              (state_ == State::awaiting_confirmation && peer_signals(Signals::confirmed));
        if (!readable || !reader_.ready() || reader_.position() >= seal_->end) {
            reader_.stop();  // or taking a late record would deliver its ticket
            return true;
        }
    }
    revisit();  // the writer may have been stopped before it rang
    return false;
}

void ShmLink::revisit() {
    if (state_ == State::closed || Hook<Later>::linked()) return;
    revisit_at_ = Clock::now() + settling_time;
    shared_.to_revisit.push_back(*this);
    shared_.has_chores = true;
}

void ShmLink::begin_failing(Status status) {
    if (!failure_) failure_ = status;
    peer_gone_ = true;
    stop_watching_peer();
}

void ShmLink::close() {
    if (state_ == State::closed) return;
    state_ = State::closed;
    shut_windows();
    shared_.closed.push_back(*this);
    shared_.has_chores = true;
    Hook<Copying>::unlink();
    Hook<Ungreeted>::unlink();
    Hook<Wide>::unlink();
    if (writer().wide()) --shared_.wide_rings;
    stop_watching_peer();
    ::shutdown(socket_.get(), SHUT_RDWR);  // reaches the peer although a forked child holds the socket
}

void ShmLink::stop_watching_peer() {
    close_lane();
    revoke_grants();
    if (own_signals_) signal(Signals::closed, true);
    shared_.unwatch(socket_);
    shared_.unwatch(process_.pidfd);
}

ShmLink::Drained ShmLink::take_one(LinkEvents& events) {
    Bytes packet;
    const RingReader::Found found = reader_.next(packet);
    // Only a peer that changes a published record makes it vanish.
    if (found == RingReader::Found::corruption || found == RingReader::Found::nothing)
        return Drained::corrupt;
    if (found == RingReader::Found::packet) {
        if (!events.on_packet(*this, packet)) [[unlikely]]
            return offer_again_later();
        ++shared_.stats.shm_packets_received;
    }
    reader_.release();
    return Drained::everything;
}

ShmLink::Drained ShmLink::offer_again_later() {
    reader_.put_back();
    revisit();
    // Only if the reader has moved, or the two sides would keep waking each other.
    const bool moved = std::exchange(refused_at_, reader_.position()) != reader_.position();
    if (moved && peer_signals(Signals::ring_for_room)) ring_peers_bell();
    return Drained::refused;
}

bool ShmLink::peer_is_gone() {
    const Notice notice = receive_notice(socket_);
    if (notice.kind == Notice::Kind::grant && state_ == State::up) {
        grants_held_.add(notice.grant, notice.memory, *peer_signals_);
        own_lane_.regions = grants_held_.regions();
    }
    peer_gone_ =
        notice.kind == Notice::Kind::hang_up || (notice.kind == Notice::Kind::none && peer_has_died());
    if (peer_gone_) close_lane();
    return peer_gone_;
}

void ShmLink::ring_peers_bell() {
    const std::uint32_t sleep = peer_bell_.as<Bell>()->ring(peer_bell_bit_);
    if (sleep != 0 && std::exchange(interrupted_sleep_, sleep) != sleep)
        uncancelled(::send, (loop_back_socket_ ? loop_back_socket_ : socket_).get(), "", 1, MSG_NOSIGNAL);
}

void ShmLink::wait_for_reader() {
    if (Hook<Waiting>::linked()) return;
    vain_looks = 0;
    shared_.waiting.push_back(*this);
}

}  // namespace srd::shm
