#include "rank.hpp"

#include <rdma/fi_atomic.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext_srd.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>

#include "common/failure.hpp"
#include "port.hpp"

namespace stress {
namespace {

constexpr unsigned messages_per_round = 4;
constexpr unsigned size_bits = 19;
// Each rank has a slot in every region: a word that it adds to, and room for its writes.
constexpr std::size_t slot_size = sizeof(std::uint64_t) + (1 << size_bits);
constexpr Duration board_interval = 20ms;
constexpr Duration error_margin = 2s;

using Bytes = std::shared_ptr<std::vector<std::byte>>;

std::uint64_t mix(std::uint64_t value) {
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15 + 1;
    return (value ^ value >> 29) * 0xbf58476d1ce4e5b9 >> 1;
}

// Every power of two is as likely, so each way of travelling gets its share.
std::size_t size_for(std::uint64_t seed) { return mix(mix(seed)) % (2U << mix(seed) % size_bits); }

Bytes room_for(std::uint64_t seed) { return std::make_shared<Bytes::element_type>(size_for(seed)); }

Bytes payload_for(std::uint64_t seed) {
    Bytes bytes = room_for(seed);
    const std::uint64_t stride = mix(seed) | 1;
    std::byte* next = bytes->data();
    for (std::size_t words = bytes->size() / sizeof seed; words > 0; --words, next += sizeof seed)
        std::memcpy(next, &(seed += stride), sizeof seed);
    std::copy_n(reinterpret_cast<const std::byte*>(&stride), bytes->size() % sizeof seed, next);
    return bytes;
}

// One rank's dealings with one life of another. In a round each sends some messages, writes and reads back,
// and adds to a word. They stop after the first round that either has marked as its last.
class Partner {
public:
    Partner(const Plan& plan, Board& board, Totals& totals, Port& port, unsigned self, unsigned rank)
        : plan_(plan),
          board_(board),
          totals_(totals),
          port_(port),
          seat_(board.seats[rank]),
          rank_(rank),
          slot_(self * slot_size),
          address_(port.insert(seat_.name)),
          outward_(stream(self, rank)),
          inward_(stream(rank, self)) {
        ++board_.met;
    }

    bool finished() const { return phase_ == Phase::finished; }
    bool buried() const { return phase_ == Phase::buried; }
    Time round_began() const { return next_round_ - plan_.pause; }
    Time next_round() const { return phase_ == Phase::trading && pending_ == 0 ? next_round_ : Time::max(); }

    void step(Time now) {
        if (phase_ <= Phase::failing && seat_.state == State::dead) {
            for (void* receive : receives_) port_.cancel(receive);
            phase_ = Phase::draining;
            waiting_since_ = std::max(seat_.doomed_at.load(), last_post_);
        }
        if (phase_ == Phase::draining || phase_ == Phase::probing) {
            const Duration waited = now - waiting_since_;
            require(pending_ == 0 || waited < plan_.timeout + error_margin,
                    about("an operation outlasted the timeout"));
            for (Duration slowest = totals_.slowest_error; slowest < waited;)
                totals_.slowest_error.compare_exchange_weak(slowest, waited);
        }
        if (pending_ > 0) return;
        if (phase_ == Phase::trading && last_) phase_ = Phase::finished;
        if (phase_ == Phase::trading && now >= next_round_)
            begin_round(now);
        else if (phase_ == Phase::draining)
            probe(now);
        else if (phase_ == Phase::probing)
            discard_leftovers();
    }

private:
    enum class Phase { trading, failing, draining, probing, discarding, buried, finished };

    std::uint64_t stream(unsigned from, unsigned to) const {
        const auto identity = [&](unsigned rank) { return board_.seats[rank].life * max_ranks + rank; };
        return mix(mix(mix(plan_.seed) + identity(from)) + identity(to));
    }

    std::string about(const std::string& trouble) const {
        return "in round " + std::to_string(rounds_) + " with rank " + std::to_string(rank_) + ", " + trouble;
    }

    void verify(bool right, const char* what) const {
        if (!right) throw tool::ExitError(tool::Exit::corrupt, about(std::string(what) + " is wrong"));
    }

    // `then` follows a success.
    void* post(const std::function<ssize_t(fid_ep*, void*)>& call, const Port::Handler& then) {
        ++pending_;
        last_post_ = Clock::now();
        return port_.post(call, [this, then](const fi_cq_err_entry& entry) {
            --pending_;
            ++totals_.operations;
            if (entry.err == 0) return then(entry);
            require(seat_.state != State::running,
                    about(std::string("it is alive, and yet: ") + fi_strerror(entry.err) + ", status " +
                          std::to_string(entry.prov_errno)));
            if (phase_ == Phase::trading) phase_ = Phase::failing;
            totals_.errors += entry.err != FI_ECANCELED;
            totals_.timeouts += entry.prov_errno == FI_SRD_STATUS_UNRESPONSIVE ||
                                entry.prov_errno == FI_SRD_STATUS_UNREACHABLE;
        });
    }

    void begin_round(Time now) {
        next_round_ = now + plan_.pause;
        last_ = ++rounds_ == plan_.rounds || board_.last_round;
        receives_.clear();
        for (unsigned count = 0; count < messages_per_round; ++count) {
            send(++outward_);
            receive(++inward_);
        }
        write_and_read(mix(outward_));
        add();
    }

    void send(std::uint64_t tag) {
        const Bytes out = payload_for(tag);
        post(
            [&](fid_ep* ep, void* context) {
                return fi_tsenddata(ep, out->data(), out->size(), nullptr, last_, address_, tag, context);
            },
            [out](const auto&) {});
    }

    // It takes any tag, so a message that overtook another lands in the wrong receive.
    void receive(std::uint64_t tag) {
        const Bytes in = room_for(tag);
        receives_.push_back(post(
            [&](fid_ep* ep, void* context) {
                return fi_trecv(ep, in->data(), in->size(), nullptr, address_, 0, ~0ULL, context);
            },
            [this, in, tag](const fi_cq_err_entry& entry) {
                verify(entry.tag == tag && entry.len == in->size() && *in == *payload_for(tag), "a message");
                totals_.bytes += in->size();
                last_ |= entry.data != 0;
            }));
    }

    void write_and_read(std::uint64_t seed) {
        const Bytes out = payload_for(seed), in = room_for(seed);
        const std::uint64_t place = slot_ + sizeof(std::uint64_t);
        const auto read_back = [=, this](const auto&) {
            if (phase_ != Phase::trading) return;
            post(
                [&](fid_ep* ep, void* context) {
                    return fi_read(ep, in->data(), in->size(), nullptr, address_, place, Port::key, context);
                },
                [=, this](const auto&) {
                    verify(*in == *out, "what was written and read back");
                    totals_.bytes += 2 * in->size();
                });
        };
        post(
            [&](fid_ep* ep, void* context) {
                return fi_write(ep, out->data(), out->size(), nullptr, address_, place, Port::key, context);
            },
            read_back);
    }

    // The word starts wherever our predecessor left it.
    void add() {
        post(
            [&](fid_ep* ep, void* context) {
                static const std::uint64_t one = 1;
                return fi_fetch_atomic(ep, &one, 1, nullptr, &fetched_, nullptr, address_, slot_, Port::key,
                                       FI_UINT64, FI_SUM, context);
            },
            [this](const auto&) {
                require(phase_ != Phase::probing, about("it is dead, and yet an atomic succeeded"));
                verify(fetched_ == expected_.value_or(fetched_), "a fetched sum");
                expected_ = fetched_ + 1;
            });
    }

    // Only now, since fresh traffic would hasten the end of what was under way.
    void probe(Time now) {
        phase_ = Phase::probing;
        waiting_since_ = now;
        add();
    }

    // Its unexpected messages are ours to dispose of.
    void discard_leftovers() {
        phase_ = Phase::discarding;
        port_.post(
            [&](fid_ep* ep, void* context) {
                const fi_msg_tagged any{.addr = address_, .ignore = ~0ULL, .context = context};
                return fi_trecvmsg(ep, &any, FI_PEEK | FI_DISCARD | FI_COMPLETION);
            },
            [this](const fi_cq_err_entry& entry) {
                if (entry.err != FI_ENOMSG) return discard_leftovers();
                port_.remove(address_);
                phase_ = Phase::buried;
            });
    }

    const Plan& plan_;
    Board& board_;
    Totals& totals_;
    Port& port_;
    const Seat& seat_;
    const unsigned rank_;
    const std::uint64_t slot_;
    const fi_addr_t address_;

    std::uint64_t outward_, inward_;  // the latest message's tag, which is also its seed
    Phase phase_ = Phase::trading;
    std::uint64_t rounds_ = 0;
    bool last_ = false;
    unsigned pending_ = 0;
    std::vector<void*> receives_;
    std::uint64_t fetched_ = 0;
    std::optional<std::uint64_t> expected_;
    Time next_round_, last_post_, waiting_since_;
};

class Rank {
public:
    Rank(const Plan& plan, Board& board, Totals& totals, unsigned self)
        : plan_(plan), board_(board), totals_(totals), self_(self), seat_(board.seats[self]) {
        for (unsigned rank = 0; rank < plan.ranks; ++rank)
            std::fill_n(&region_[rank * slot_size], sizeof(std::uint64_t), std::byte{});
        seat_.name = port_.name();
        seat_.state = State::running;
    }

    void run() {
        while (!step()) {
            if (seat_.order == Order::close) return;
            if (seat_.order == Order::compute) {
                std::this_thread::sleep_for(3 * plan_.timeout);
                seat_.order = Order::none;
            }
        }
        // The others may still need our region.
        ++board_.finished;
        const auto running = [](const Seat& seat) { return seat.state == State::running; };
        while (board_.finished < std::count_if(board_.seats.begin(), board_.seats.end(), running))
            std::this_thread::sleep_for(board_interval);
    }

private:
    // True once it has finished with all who are alive.
    bool step() {
        const Time now = Clock::now();
        Time wake = now + board_interval;
        bool finished = true;
        for (unsigned rank = 0; rank < plan_.ranks; ++rank) {
            std::optional<Partner>& partner = partners_[rank];
            const State state = board_.seats[rank].state;
            if (!partner && rank != self_ && state == State::running)
                partner.emplace(plan_, board_, totals_, port_, self_, rank);
            finished &= partner ? partner->finished() : state != State::absent;
            if (!partner) continue;
            partner->step(now);
            wake = std::min(wake, partner->next_round());
            if (partner->buried()) bury(rank, now);
        }
        if (!finished) port_.wait(wake - now);
        return finished;
    }

    // Where the death took a timeout to show, the living must have been served meanwhile.
    void bury(unsigned dead, Time now) {
        partners_[dead].reset();
        const Time doomed_at = board_.seats[dead].doomed_at;
        for (const std::optional<Partner>& partner : partners_) {
            require(!partner || now - doomed_at < plan_.timeout ||
                        partner->round_began() > doomed_at + plan_.timeout / 4,
                    "waiting for a dead rank held up the living");
        }
        ++board_.buried;
    }

    const Plan& plan_;
    Board& board_;
    Totals& totals_;
    const unsigned self_;
    Seat& seat_;
    std::unique_ptr<std::byte[]> region_{new std::byte[plan_.ranks * slot_size]};
    std::vector<std::optional<Partner>> partners_{plan_.ranks};
    Port port_{{region_.get(), plan_.ranks* slot_size}};  // last, so that it closes while its buffers exist
};

std::string holdings() {
    const auto entries = [](const char* directory) {
        return std::to_string(std::distance(std::filesystem::directory_iterator(directory), {}));
    };
    std::size_t shared = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) shared += line.find("/memfd:") != std::string::npos;
    return entries("/proc/self/fd") + " descriptors, " + entries("/proc/self/task") + " threads and " +
           std::to_string(shared) + " shared files";
}

}  // namespace

void run_rank(const Plan& plan, Board& board, Totals& totals, unsigned rank) {
    const std::string before = holdings();
    Rank(plan, board, totals, rank).run();
    // A thread is still listed for a moment after it has been joined.
    for (int tries = 0; tries < 500 && holdings() != before; ++tries) std::this_thread::sleep_for(10ms);
    require(holdings() == before, "it began with " + before + ", and is left with " + holdings());
}

}  // namespace stress
