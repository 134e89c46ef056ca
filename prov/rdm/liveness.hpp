// Tells a dead peer from a busy one, whose stand-in thread answers pings.
//
// Only the peer's own packets show that it lives, since a NIC acknowledges even for a process that is
// stopped. But a ping can wait behind our other packets, and for that long their delivery must do. Silence is
// counted in ticks and not by the clock, so that a job which was suspended whole resumes unharmed.
#pragma once

#include "rdm/channel.hpp"

namespace srd::rdm {

class Liveness {
public:
    static Duration tick_interval(const Settings& settings) {
        return settings.timeout == 0s ? 250ms : std::clamp<Duration>(settings.timeout / 10, 1ms, 250ms);
    }

    void on_heard() { heard_ = true; }
    void on_advance() { advanced_ = reached_ = true; }
    // A peer whose packets we have no memory for cannot ping us, so it is answered unasked.
    void on_refused() { refused_ = owes_pong_ = true; }
    void on_peer_short() { owes_pong_ = true; }
    // Pings the peer now, and waits to hear from it although nothing depends on that.
    void doubt(Channel& channel) {
        doubted_ = true;
        channel.try_signal(wire::Kind::ping);
    }
    bool in_doubt() const { return doubted_; }
    bool reached() const { return heard_ || reached_; }
    Duration silence(const Settings& settings) const { return silent_ticks_ * tick_interval(settings); }

    // We have waited for it for a second, with no sign of life and no packet delivered.
    bool stalled(const Settings& settings) const {
        return !heard_ && !advanced_ && stalled_ticks_ * tick_interval(settings) >= 1s;
    }

    // Before tick(). `waits` is for room or for delivery.
    void count_stall(const Settings& settings, bool waits) {
        if (stalled(settings)) return;
        stalled_ticks_ = waits && !heard_ && !advanced_ ? std::min(stalled_ticks_, std::uint8_t{254}) + 1 : 0;
    }

    // Pings a peer that has been silent while we `depend` on it, and in the end fails the channel.
    void tick(Channel& channel, bool depend) {
        const Settings& settings = channel.context().settings;
        const bool advanced = advanced_;
        if (owes_pong_) channel.try_signal(wire::Kind::pong, refused_ ? wire::no_memory : 0);
        advanced_ = refused_ = owes_pong_ = false;
        reached_ |= heard_;
        if (std::exchange(heard_, false) || !(depend || doubted_) || settings.timeout == 0s) {
            doubted_ = false;
            silent_ticks_ = 0;
            ping_ = Ping::none;
            return;
        }
        const bool ping_waits =
            ping_ == Ping::queued || (ping_ == Ping::sent && !channel.link().delivered(ticket_));
        if (!(advanced && ping_waits)) ++silent_ticks_;
        const Duration silent = silence(settings);
        if (silent > settings.timeout)
            return channel.fail(reached_ ? Status::unresponsive : Status::unreachable);
        channel.link().knock();
        if (reached_ && silent % (settings.timeout / 4) < tick_interval(settings)) {
            if (channel.unsent_replies() == 0 && !ping_waits)
                channel.can_reply() ? channel.signal(wire::Kind::ping) : channel.try_signal(wire::Kind::ping);
            if (ping_ == Ping::none) ping_ = Ping::queued;
        }
        if (ping_ != Ping::queued || channel.failed() || channel.unsent_replies() > 0) return;
        ticket_ = channel.link().take_ticket(Urgency::relaxed);
        ping_ = Ping::sent;
    }

private:
    // The first of this silence.
    enum class Ping : std::uint8_t { none, queued, sent };

    Ticket ticket_{};
    std::uint32_t silent_ticks_ = 0;
    std::uint8_t stalled_ticks_ = 0;
    Ping ping_ = Ping::none;
    bool heard_ = false;  // these four since the last tick
    bool advanced_ : 1 = false;
    bool refused_ : 1 = false;
    bool owes_pong_ : 1 = false;
    bool reached_ : 1 = false;
    bool doubted_ : 1 = false;
};

}  // namespace srd::rdm
