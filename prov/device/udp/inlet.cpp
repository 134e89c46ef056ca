#include "device/udp/inlet.hpp"

#include <sys/syscall.h>

#include "device/udp/socket_options.hpp"
#include "device/udp/wire.hpp"

namespace srd::udp {
namespace {

// Opening and closing cost about what it saves on 100 datagrams, so it waits longer after each short life.
constexpr unsigned shortest_run = 64, longest_run = 16 * 1024, good_life = 1024;
constexpr unsigned misfit_weight = 4, most_misfits = 32;
constexpr std::uint16_t discard_port = 9;

// A longer one may be part of a train.
bool is_short(std::size_t size) { return size < min_datagram_size; }

bool connect_to(const Descriptor& socket, const Place& place) {
    const SocketAddress address(place);
    return uncancelled(::connect, socket.get(), address.get(), address.size()) == 0;
}

}  // namespace

void Inlet::on_received(const Place& from, std::size_t size, bool alone) {
    if (is_open()) {
        count_misfit();
        // The peer takes another port after each silence.
        if (!retiring_ && from.gid == peer_.gid && alone && is_short(size) &&
            !connect_to(socket_, peer_ = from))
            retire();
        return;
    }
    run_ = std::exchange(peer_, from).gid == from.gid && alone && is_short(size) ? run_ + 1 : 0;
    // Connecting would fix the address of a socket that has none.
    if (run_ == run_to_open_ && !is_unspecified(place_.gid)) open();
}

void Inlet::open() {
    const SocketAddress address(place_, scope_);
    socket_ = open_socket(address.family());
    run_ = misfits_ = 0;
    retiring_ = false;
    set_option(socket_, SOL_SOCKET, SO_RCVBUF, get_option(receiver_, SOL_SOCKET, SO_RCVBUF) / 2);
    queue_errors(socket_, place_.gid);
    const int was_shared = get_option(receiver_, SOL_SOCKET, SO_REUSEPORT);
    for (const Descriptor* sharer : {&receiver_, &std::as_const(socket_)})
        set_option(*sharer, SOL_SOCKET, SO_REUSEPORT, 1);
    const bool bound = ::bind(socket_.get(), address.get(), address.size()) == 0;
    if (!bound || !connect_to(socket_, peer_)) retire();
    set_option(receiver_, SOL_SOCKET, SO_REUSEPORT, was_shared);
}

bool Inlet::receive(MutableBytes buffer, DatagramEvents& events) {
    SocketAddress from;  // another's may have come before it was connected
    socklen_t from_size = SocketAddress::capacity;
    const long size =
        ::syscall(SYS_recvfrom, socket_.get(), buffer.data(), buffer.size(), 0, from.get(), &from_size);
    const bool followed_another = !std::exchange(was_idle_, size < 0);
    if (size < 0) {
        if (errno != EAGAIN) return has_errors_ = true;
        if (retiring_ && !has_errors_) socket_ = {};
        return false;
    }
    ++run_;
    if (!is_short(size))
        retire();
    else if (followed_another)
        count_misfit();
    else if (misfits_ > 0)
        --misfits_;
    events.on_datagram({from.place(), place_.socket}, buffer.first(size), Congestion::none);
    return true;
}

void Inlet::count_misfit() {
    misfits_ += misfit_weight;
    if (misfits_ > most_misfits) retire();
}

// Closing it would lose what has just come, and would not be enough while a forked child holds it.
void Inlet::retire() {
    if (std::exchange(retiring_, true)) return;
    run_to_open_ =
        std::exchange(run_, 0) >= good_life ? shortest_run : std::min(2 * run_to_open_, longest_run);
    if (!connect_to(socket_, {place_.gid, discard_port})) socket_ = {};
}

}  // namespace srd::udp
