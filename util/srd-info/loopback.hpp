// Two queue pairs of one EFA device, in protection domains of their own, for the self-test.
#pragma once

#include <deque>
#include <functional>

#include "device/efa/work_queues.hpp"

namespace srd::info {

// What the device did, where an assumption is broken.
struct Surprise : std::runtime_error {
    using runtime_error::runtime_error;
};

void expect(bool condition, const auto&... otherwise) {
    if (!condition) throw Surprise(concat(otherwise...));
}

// The links' events never come, since there are no links.
class Port final : private efa::WorkEvents, private LinkEvents {
public:
    static constexpr Duration patience = 2s;

    struct Arrival {
        efa::Received details;
        std::vector<std::byte> packet;
    };

    Port(const efa::DeviceInfo& info, bool datagrams)
        : device_(efa::open_device(info, settings_, false)),
          queues_(std::in_place, device(),
                  QueuePairContext{*this, settings_, stats_, activity_, false, datagrams}, qkey_) {}

    efa::EfaDevice& device() { return static_cast<efa::EfaDevice&>(*device_); }
    efa::WorkQueues& queues() { return *queues_; }
    void destroy_queue_pair() { queues_.reset(); }
    // Both ports have the device's one GID.
    const efa::AddressHandle& handle() {
        if (!handle_) handle_ = device().domain().address_handle(device().info().address.gid);
        return *handle_;
    }

    // Posts a send of `size` counting bytes, or what `change` makes of it, and waits for its status.
    Status post(std::uint16_t qpn, std::size_t size, const std::function<void(efa::Work&)>& change = {}) {
        efa::Work& work = *queues().next_free();
        for (std::size_t at = 0; at < size; ++at) work.buffer[at] = counting(at);
        work.size = size;
        work.address_handle = handle().get();
        work.qpn = qpn;
        work.qkey = qkey_;
        if (change) change(work);
        queues().stage(work);
        queues().ring_doorbell();
        return await(statuses_, "a request did not complete");
    }
    Arrival receive() { return await(arrivals_, "nothing arrived"); }

    static std::byte counting(std::size_t at) { return static_cast<std::byte>(at % 251 + 1); }

private:
    template <class Result>
    Result await(std::deque<Result>& results, const char* otherwise) {
        for (const Time deadline = Clock::now() + patience; queues().poll(*this), results.empty();
             pause_for(20us))
            expect(Clock::now() < deadline, otherwise, " within ", patience / 1s, " s");
        Result first = std::move(results.front());
        results.pop_front();
        return first;
    }

    void on_completion(efa::Work&, Status status) override { statuses_.push_back(status); }
    bool on_postponed(efa::Work&) override { return false; }
    void on_receive(const efa::Received& received) override {
        arrivals_.push_back({received, {received.packet.begin(), received.packet.end()}});
    }
    bool on_accept(Link&, const Address&) override { return false; }
    bool on_packet(Link&, Bytes) override { return false; }
    void on_advance(Link&) override {}
    void on_rdma_done(Link&, PoolId, Status) override {}
    bool on_immediate(Link&, const Immediate&) override { return false; }
    void on_failure(Link&, Status) override {}

    static constexpr std::uint32_t qkey_ = 0x5e1f7e57;

    Settings settings_{.cache_count = 0};
    Stats stats_;
    Alarm alarm_;
    Activity activity_{alarm_};
    std::unique_ptr<Device> device_;
    std::shared_ptr<const efa::AddressHandle> handle_;
    std::optional<efa::WorkQueues> queues_;
    std::deque<Status> statuses_;
    std::deque<Arrival> arrivals_;
};

}  // namespace srd::info
