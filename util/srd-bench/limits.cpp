#include "limits.hpp"

#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>

#include "base/newer_linux.hpp"
#include "tcp.hpp"

namespace bench {
namespace {

class Limit : public Workload {
public:
    Limit(const Role& role, SharedBuffers& shared)
        : Workload(role),
          ours_(role.leads() ? shared.from_leader : shared.from_follower),
          theirs_(role.leads() ? shared.from_follower : shared.from_leader),
          ring_(shared.ring) {}

protected:
    void advance(std::uint64_t steps = 1) { ours_.count.store(count_ += steps, std::memory_order_release); }

    // Reads the partner's line only when what was last seen there is not enough.
    void await_count(std::uint64_t count, std::uint64_t slack = 0) {
        while (seen_ + slack < count) seen_ = theirs_.count.load(std::memory_order_acquire);
    }

    SharedBuffers::Line& ours_;
    SharedBuffers::Line& theirs_;
    std::span<SharedBuffers::Slot> ring_;
    std::uint64_t count_ = 0;

private:
    std::uint64_t seen_ = 0;
};

// One line in each direction, with the flag beside the data: the least that a message queue can do.
class CacheLine final : public Limit {
public:
    using Limit::Limit;

    void lead(std::uint64_t iterations, Laps& laps) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            put(i);
            laps.mark();
            get(i, count_);
        }
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            get(i, count_ + 1);
            put(i);
        }
    }

private:
    void put(std::uint64_t message) {
        std::memcpy(ours_.data.data(), payload_.outgoing(message).data(), role_.job.size);
        advance();
    }
    void get(std::uint64_t message, std::uint64_t count) {
        await_count(count);
        std::memcpy(payload_.incoming(message).data(), theirs_.data.data(), role_.job.size);
    }
};

// A line for each message, and a reply for each window.
class LineStream final : public Limit {
public:
    LineStream(const Role& role, SharedBuffers& shared) : Limit(role, shared), lines_(shared.lines) {}

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t message = 0; message < iterations * window;) {
            SharedBuffers::Message& line = lines_[count_ % lines_.size()];
            std::memcpy(&line.word, payload_.outgoing(message).data(), sizeof line.word);
            line.count.store(++count_, std::memory_order_release);
            if (++message % window == 0) await_count(count_);
        }
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t message = 0; message < iterations * window;) {
            const std::uint64_t next = count_ + message % window;
            const SharedBuffers::Message& line = lines_[next % lines_.size()];
            while (line.count.load(std::memory_order_acquire) <= next) continue;
            std::memcpy(payload_.incoming(message).data(), &line.word, sizeof line.word);
            if (++message % window == 0) advance(window);
        }
    }

private:
    std::span<SharedBuffers::Message> lines_;
};

// The partner's payload, reached with one system call for each copy.
class PartnerMemory {
public:
    PartnerMemory(ControlSocket& partner, const Payload& payload)
        : partner_(partner.exchange(Location{getpid(), payload.memory().data()})) {
        prctl(PR_SET_PTRACER, partner_.process);  // under Yama, siblings need leave to reach each other
    }

    void read(std::span<std::byte> ours, std::size_t offset) const { copy(process_vm_readv, ours, offset); }
    void write(std::span<std::byte> ours, std::size_t offset) const { copy(process_vm_writev, ours, offset); }

private:
    struct Location {
        pid_t process;
        std::byte* memory;
    };

    void copy(decltype(process_vm_readv) call, std::span<std::byte> ours, std::size_t offset) const {
        const iovec local{ours.data(), ours.size()}, remote{partner_.memory + offset, ours.size()};
        or_fail(call(partner_.process, &local, 1, &remote, 1, 0), "copy across processes", Exit::unavailable);
    }

    Location partner_;
};

// The leader copies out of the follower's memory.
class CrossMemory final : public Workload {
public:
    explicit CrossMemory(const Role& role) : Workload(role), partner_(role.partner, payload_) {}

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            partner_.read(payload_.incoming(message), payload_.outgoing_offset(message));
    }

    void follow(std::uint64_t) override {}

private:
    PartnerMemory partner_;
};

// The leader writes the first half of each message while the follower reads the second.
class SplitCrossMemory final : public Limit {
public:
    SplitCrossMemory(const Role& role, SharedBuffers& shared)
        : Limit(role, shared), partner_(role.partner, payload_) {}

    void lead(std::uint64_t iterations, Laps&) override {
        meet();
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            partner_.write(payload_.outgoing(message).first(half_), payload_.incoming_offset(message));
        meet();
    }

    void follow(std::uint64_t iterations) override {
        meet();
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            partner_.read(payload_.incoming(message).subspan(half_),
                          payload_.outgoing_offset(message) + half_);
        meet();
    }

private:
    void meet() {
        advance();
        await_count(count_);
    }

    PartnerMemory partner_;
    std::size_t half_ = role_.job.size / 2;
};

// Calls `visit` on each piece of a buffer.
void in_pieces(std::span<std::byte> buffer, std::size_t piece_size, auto visit) {
    for (std::size_t offset = 0; offset < buffer.size(); offset += piece_size)
        visit(buffer.subspan(offset, std::min(piece_size, buffer.size() - offset)));
}

// The leader copies into a shared ring while the follower copies out of it.
class Ring final : public Limit {
public:
    using Limit::Limit;

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            in_pieces(payload_.outgoing(message), sizeof(SharedBuffers::Slot),
                      [&](std::span<std::byte> piece) {
                          await_count(count_ + 1, ring_.size());
                          std::memcpy(slot(), piece.data(), piece.size());
                          advance();
                      });
        await_count(count_);
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            in_pieces(payload_.incoming(message), sizeof(SharedBuffers::Slot),
                      [&](std::span<std::byte> piece) {
                          await_count(count_ + 1);
                          std::memcpy(piece.data(), slot(), piece.size());
                          advance();
                      });
    }

private:
    std::byte* slot() { return ring_[count_ % ring_.size()].data(); }
};

// A connected socket, polled without sleeping. Nothing is resent, so the path must not lose packets.
class UdpSocket {
public:
    UdpSocket(ControlSocket& partner, in_addr own_address)
        : socket_(or_fail(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a UDP socket")) {
        sockaddr_in address{.sin_family = AF_INET, .sin_addr = own_address};
        auto* generic = reinterpret_cast<sockaddr*>(&address);
        socklen_t length = sizeof address;
        or_fail(bind(socket_.get(), generic, length), "bind a UDP socket");
        or_fail(getsockname(socket_.get(), generic, &length), "name a UDP socket");
        address = partner.exchange(address);
        or_fail(connect(socket_.get(), generic, length), "connect a UDP socket");
    }

    // Turns GSO and GRO on, and gives the most that one send then takes.
    std::size_t use_bursts() {
        constexpr std::size_t max_segments = 64;
        const std::size_t segment = datagram_size();
        set(SOL_UDP, UDP_SEGMENT, segment);
        set(SOL_UDP, UDP_GRO, 1);
        set(SOL_SOCKET, SO_RCVBUF, MiB);
        return std::min(max_datagram / segment, max_segments) * segment;
    }

    std::size_t datagram_size() const { return std::min(get(IPPROTO_IP, IP_MTU) - headers, max_datagram); }
    std::size_t capacity() const { return get(SOL_SOCKET, SO_RCVBUF) / 2; }  // the rest is for overhead

    void send(std::span<const std::byte> buffer) {
        or_fail(::send(socket_.get(), buffer.data(), buffer.size(), 0), "send a datagram");
    }

    std::size_t receive(std::span<std::byte> buffer) {
        for (;;) {
            const ssize_t length = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
            if (length >= 0 || errno != EAGAIN) return or_fail(length, "receive a datagram");
        }
    }

private:
    static constexpr std::size_t headers = 28, max_datagram = 65535 - headers;

    void set(int level, int option, std::size_t value) {
        const int narrow = static_cast<int>(value);
        or_fail(setsockopt(socket_.get(), level, option, &narrow, sizeof narrow), "set a UDP option",
                Exit::unavailable);
    }

    std::size_t get(int level, int option) const {
        int value = 0;
        socklen_t length = sizeof value;
        or_fail(getsockopt(socket_.get(), level, option, &value, &length), "read a UDP option");
        return value;
    }

    srd::Descriptor socket_;
};

class UdpLatency final : public Workload {
public:
    UdpLatency(const Role& role, in_addr address)
        : Workload(role),
          socket_(role.partner, address),
          burst_(role.job.size > socket_.datagram_size() ? socket_.use_bursts() : role.job.size) {}

    void lead(std::uint64_t iterations, Laps& laps) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            send(i);
            laps.mark();
            receive(i);
        }
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            receive(i);
            send(i);
        }
    }

private:
    void send(std::uint64_t message) {
        in_pieces(payload_.outgoing(message), burst_,
                  [&](std::span<std::byte> piece) { socket_.send(piece); });
    }

    void receive(std::uint64_t message) {
        for (auto rest = payload_.incoming(message); !rest.empty();)
            rest = rest.subspan(socket_.receive(rest));
    }

    UdpSocket socket_;
    std::size_t burst_;
};

// Full GSO bursts into a GRO socket. The receiver's byte count, in shared memory, holds the sender
// within the socket's buffer at no cost in packets.
class UdpBandwidth final : public Limit {
public:
    UdpBandwidth(const Role& role, SharedBuffers& shared, in_addr address)
        : Limit(role, shared),
          socket_(role.partner, address),
          burst_(socket_.use_bursts()),
          in_flight_(std::max(burst_, socket_.capacity())) {}

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            in_pieces(payload_.outgoing(message), burst_, [&](std::span<std::byte> piece) {
                await_count(count_ += piece.size(), in_flight_);
                socket_.send(piece);
            });
        await_count(count_);
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            for (auto rest = payload_.incoming(message); !rest.empty();) {
                const std::size_t length = socket_.receive(rest);
                rest = rest.subspan(length);
                advance(length);
            }
    }

private:
    UdpSocket socket_;
    std::size_t burst_;
    std::size_t in_flight_;
};

// One connection with the kernel's defaults, polled without sleeping.
class TcpBandwidth final : public Limit {
public:
    TcpBandwidth(const Role& role, SharedBuffers& shared, in_addr address)
        : Limit(role, shared), socket_(connect_sides(role, inet_ntoa(address))) {}

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            move_all(::send, payload_.outgoing(message));
        await_count(++count_);
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t message = 0; message < iterations * window; ++message)
            move_all(::recv, payload_.incoming(message));
        advance();
    }

private:
    static ControlSocket connect_sides(const Role& role, const std::string& own_address) {
        if (role.leads()) {
            const std::string address = role.partner.receive_bytes();
            return connect_to(address, role.partner.receive<std::uint16_t>(), Seconds(10));
        }
        Listener listener(own_address, 0);
        role.partner.send_bytes(own_address);
        role.partner.send(listener.port());
        return listener.accept();
    }

    void move_all(auto call, std::span<std::byte> rest) const {
        while (!rest.empty()) {
            const ssize_t moved = call(socket_.fd(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
            if (moved >= 0 || errno != EAGAIN) rest = rest.subspan(or_fail(moved, "move bytes by TCP"));
        }
    }

    ControlSocket socket_;
};

}  // namespace

std::unique_ptr<Workload> make_limit(const Role& role, SharedBuffers& shared, in_addr address) {
    switch (role.job.test) {
    case Test::cache_line: return std::make_unique<CacheLine>(role, shared);
    case Test::line_stream: return std::make_unique<LineStream>(role, shared);
    case Test::tcp_bandwidth: return std::make_unique<TcpBandwidth>(role, shared, address);
    case Test::cross_memory: return std::make_unique<CrossMemory>(role);
    case Test::split_cross_memory: return std::make_unique<SplitCrossMemory>(role, shared);
    case Test::ring: return std::make_unique<Ring>(role, shared);
    case Test::udp_latency: return std::make_unique<UdpLatency>(role, address);
    default: return std::make_unique<UdpBandwidth>(role, shared, address);
    }
}

}  // namespace bench
