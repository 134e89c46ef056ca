#include "threads.hpp"

#include <rdma/fi_tagged.h>

#include <algorithm>
#include <future>
#include <list>
#include <optional>
#include <thread>

#include "fabric.hpp"
#include "payload.hpp"
#include "supervisor.hpp"

namespace bench {
namespace {

enum class Phase { opening, warming_up, measuring, over };

// Two endpoints on a completion queue of their own, and the messages from one to the other.
class Loop {
public:
    Loop(FabricDomain& domain, std::size_t size, Heartbeat& heartbeat)
        : sent_(Side::leader, {.test = Test::rate, .size = size}),
          received_(Side::follower, {.test = Test::rate, .size = size}),
          group_(domain, heartbeat) {
        domain.insert(address_of(sender_));
        group_.expose(received_.memory(), receiver_);
        peer_ = domain.insert(address_of(receiver_));
    }

    void prepare(const Batch& batch) {
        sent_.prepare(batch);
        received_.prepare(batch);
    }

    void pass_window() {
        for (unsigned message = 0; message < window; ++message) {
            const auto buffer = received_.incoming(message);
            group_.receive("fi_trecv", [&](void* context) {
                return fi_trecv(receiver_, buffer.data(), buffer.size(), group_.descriptor(), FI_ADDR_UNSPEC,
                                tag, 0, context);
            });
        }
        for (unsigned message = 0; message < window; ++message) {
            const auto buffer = sent_.outgoing(message);
            group_.inject("fi_tinject",
                          [&] { return fi_tinject(sender_, buffer.data(), buffer.size(), peer_, tag); });
        }
        group_.finish_receives();
    }

    void check() const {
        if (!received_.arrived_intact())
            throw ExitError(Exit::corrupt, "a thread's message did not arrive as it was sent");
    }

    void pass_distinct_window(std::uint64_t seed) {
        prepare({.seed = seed});
        pass_window();
        check();
    }

private:
    static constexpr std::uint64_t tag = 1;

    Payload sent_, received_;
    EndpointGroup group_;
    fid_ep* sender_ = group_.open_endpoint();
    fid_ep* receiver_ = group_.open_endpoint();
    fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
};

// Two cache lines from its neighbours, or the test would itself have the threads share one.
struct alignas(128) LoopThread {
    Heartbeat heartbeat{};
    std::atomic<bool> is_open = false, is_connected = false;
    std::uint64_t messages = 0;
    Clock::time_point start, end;
    std::optional<Loop> opened;
    std::future<void> outcome;  // last, since it joins the thread

    void run(FabricDomain& domain, std::size_t size, int cpu, const std::atomic<Phase>& phase) {
        pin_to(cpu);
        Loop& loop = opened.emplace(domain, size, heartbeat);
        is_open = true;
        while (phase == Phase::opening) std::this_thread::yield();

        loop.pass_distinct_window(2 * cpu + 1);
        loop.prepare({});
        is_connected = true;
        while (phase == Phase::warming_up) loop.pass_window();

        loop.prepare({});
        start = Clock::now();
        do {
            loop.pass_window();
            messages += window;
        } while (phase == Phase::measuring);
        end = Clock::now();
        loop.check();
        loop.pass_distinct_window(2 * cpu + 2);
    }
};

class LoopThreads {
public:
    explicit LoopThreads(Heartbeat& heartbeat) : heartbeat_(heartbeat) {}
    ~LoopThreads() { phase_ = Phase::over; }

    // One at a time and before any traffic, since libfabric 2.6's shm crashes otherwise.
    void start(FabricDomain& domain, std::size_t size, int cpu) {
        LoopThread& thread = threads_.emplace_back();
        thread.outcome = std::async(std::launch::async, &LoopThread::run, &thread, std::ref(domain), size,
                                    cpu, std::cref(phase_));
        while (!thread.is_open) watch_for(Seconds(0.001));
    }

    Figures measure(Seconds length) {
        phase_ = Phase::warming_up;
        for (const LoopThread& thread : threads_)
            while (!thread.is_connected) watch_for(Seconds(0.001));
        watch_for(length * warm_up_share);
        phase_ = Phase::measuring;
        watch_for(length);
        phase_ = Phase::over;

        Figures figures;
        auto start = Clock::time_point::max(), end = Clock::time_point::min();
        for (LoopThread& thread : threads_) {
            thread.outcome.get();
            figures.operations += thread.messages;
            start = std::min(start, thread.start);
            end = std::max(end, thread.end);
        }
        figures.mean_us = Seconds(end - start).count() * 1e6 / static_cast<double>(figures.operations);
        return figures;
    }

private:
    // Sleeps, but for passing on the threads' heartbeats and failures.
    void watch_for(Seconds length) {
        const auto end = Clock::now() + length;
        for (Seconds left = length; left > Seconds::zero(); left = end - Clock::now()) {
            std::this_thread::sleep_for(std::min(left, Seconds(0.05)));
            std::uint64_t beats = 0;
            for (LoopThread& thread : threads_) {
                if (thread.outcome.wait_for(Seconds::zero()) == std::future_status::ready)
                    thread.outcome.get();
                beats += thread.heartbeat.beats();
            }
            if (std::exchange(beats_seen_, beats) != beats) heartbeat_.beat();
        }
    }

    Heartbeat& heartbeat_;
    std::uint64_t beats_seen_ = 0;
    std::atomic<Phase> phase_ = Phase::opening;
    std::list<LoopThread> threads_;
};

}  // namespace

Result measure_threads(const std::string& provider, const Job& job, std::span<const int> cpus,
                       Heartbeat& heartbeat) {
    FabricDomain domain(provider, job);
    LoopThreads threads(heartbeat);
    for (const int cpu : cpus) threads.start(domain, job.size, cpu);
    return {domain.info().fabric_attr->prov_name, threads.measure(Seconds(job.seconds))};
}

}  // namespace bench
