// A link within one machine and network namespace: a ring each way, and a socket that wakes the peer and
// tells of its death. The connector makes the rings, and may write at once.
#pragma once

#include "device/queue_pair.hpp"
#include "device/ring.hpp"
#include "poller.hpp"

namespace efasim {

class LocalLink final : public srd::Link {
public:
    LocalLink(const Poller& poller, srd::Descriptor socket);
    ~LocalLink() { LocalLink::close(); }

    // For the connector. Either may throw.
    void greet(const srd::Address& own);
    // Raises events, and says whether there were any.
    bool poll(srd::LinkEvents& events, Time now);
    // Has the peer make the socket readable when there is work, and gives the time at which to poll
    // regardless.
    Time arm();

    bool is_closed() const { return closed_; }
    int descriptor() const { return socket_.get(); }
    pid_t process() const { return process_; }

    srd::Handover commit(std::size_t size) override;
    void ring_doorbell() override {}
    srd::Ticket take_ticket(srd::Urgency /*urgency*/) override { return srd::Ticket{writer_.position()}; }
    bool delivered(srd::Ticket ticket) override {
        return writer_.consumed(static_cast<std::uint64_t>(ticket));
    }
    void close() override { end(srd::Status::no_destination); }

private:
    // What one side tells the other.
    struct Signals {
        static constexpr std::uint32_t packets = 0x1, room = 0x2;

        alignas(2 * srd::cache_line) std::atomic<std::uint32_t> sleeps_until;
        std::atomic<srd::Status> ending;
    };
    struct Segment;

    srd::MutableBytes make_room(std::size_t least, std::size_t most, std::uintptr_t like) override;
    void map(const srd::Descriptor& memory, std::size_t side);
    bool read_socket(srd::LinkEvents& events);
    bool drain(srd::LinkEvents& events, std::size_t budget);
    bool has_fallen_silent(Time now);
    void wake_peer_for(std::uint32_t what);
    void end(srd::Status for_peer);
    void fail(srd::LinkEvents& events, srd::Status status);

    srd::Descriptor socket_;
    Poller::Watch watch_;
    pid_t process_;
    srd::Mapping segment_;
    Signals *ours_ = nullptr, *theirs_ = nullptr;
    srd::RingWriter writer_;
    srd::RingReader reader_;
    bool closed_ = false;
    bool wants_room_ = false;

    // While the peer has something to read.
    Time check_at_ = srd::never;
    srd::Duration silence_{};
    std::uint64_t checked_position_ = 0;
};

}  // namespace efasim
