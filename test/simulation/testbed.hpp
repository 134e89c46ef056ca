// Senders that stream checked messages to one receiver, over a network of 100 Gb/s.
#pragma once

#include "simulation/host.hpp"

namespace srd::test {

class Testbed {
public:
    static constexpr std::uint64_t endless = UINT64_MAX;

    struct Shape {
        std::size_t senders = 1;
        std::size_t mtu = 9000;
        Family family = Family::ipv4;
        std::size_t message_size = 64 * KiB;
        std::size_t sends = 64;  // under way, for each sender
        std::size_t receives = 1;
    };

    Testbed(std::uint64_t seed, const Shape& shape)
        : network(seed),
          shape_(shape),
          receiver_(network, host_address(0, shape.family), shape.mtu),
          flows_(shape.senders) {
        network.conditions = {
            .delay = 10us, .time_per_byte = Simulation::Picoseconds(80), .socket_bytes = 4 * MiB};
        network.routes.resize(8);
        Dice dice(seed);
        for (std::byte& byte : pattern_) byte = static_cast<std::byte>(dice.below(256));
        receiver_.on_completion = std::bind_front(&Testbed::on_received, this);
        for (std::size_t number = 0; number < shape.senders; ++number) {
            Flow& flow = flows_[number];
            flow.host =
                std::make_unique<SimulatedHost>(network, host_address(number + 1, shape.family), shape.mtu);
            flow.host->addresses.insert(receiver_.endpoint.address());
            flow.host->on_completion = [this, number](const rdm::Completion&, const rdm::Failure& failure) {
                if (failure.error != 0) throw Objection("a send failed");
                send(number);
            };
            flow.buffers.resize(shape.receives * shape.message_size);
            for (std::size_t index = 0; index < shape.receives; ++index)
                receive(number, &flow.buffers[index * shape.message_size]);
        }
    }

    void start(std::size_t number, std::uint64_t bytes = endless) {
        flows_[number].wanted = bytes / shape_.message_size;
        for (std::size_t count = 0; count < shape_.sends; ++count) send(number);
        flows_[number].host->wake();
    }
    void start_all(std::uint64_t bytes = endless) {
        for (std::size_t number = 0; number < flows_.size(); ++number) start(number, bytes);
    }

    // Payload that has reached the receiving program, in whole messages.
    std::uint64_t received() const { return received_; }
    std::uint64_t received_from(std::size_t number) const {
        return flows_[number].received * shape_.message_size;
    }
    bool any_finished() const { return any_finished_; }
    std::uint64_t resends() const {
        std::uint64_t sum = 0;
        for (const Flow& flow : flows_) sum += flow.host->endpoint.stats().udp_resends;
        return sum;
    }
    Duration queueing() { return network.queueing_at(receiver_.place()); }

    // What bare UDP would take, so that all of our own headers count against us.
    Duration ideal_time(std::uint64_t bytes, std::size_t mtu) const {
        const std::size_t payload = mtu - Simulation::ip_overhead(receiver_.place());
        const auto on_wire =
            static_cast<std::int64_t>(bytes * (mtu + Simulation::ethernet_overhead) / payload);
        return std::chrono::ceil<Duration>(on_wire * network.conditions.time_per_byte);
    }
    // Runs for `time`, and gives the throughput as a share of the ideal.
    double throughput(Duration time, std::size_t mtu = 0) {
        const std::uint64_t before = received_;
        network.run_for(time);
        return std::chrono::duration<double>(ideal_time(received_ - before, mtu ? mtu : shape_.mtu)) / time;
    }

    Simulation network;

private:
    static constexpr std::size_t variants = 4093;

    struct Flow {
        std::unique_ptr<SimulatedHost> host;
        std::uint64_t wanted = 0, sent = 0, received = 0;
        std::vector<std::byte> buffers;
    };

    const std::byte* message(std::size_t number, std::uint64_t index) const {
        return &pattern_[(number * 64 + index) % variants];
    }

    void send(std::size_t number) {
        Flow& flow = flows_[number];
        if (flow.sent == flow.wanted) return;
        if (!flow.host->endpoint.send({.kind = FI_TAGGED | FI_SEND,
                                       .flags = FI_COMPLETION | FI_REMOTE_CQ_DATA,
                                       .peer = 0,
                                       .tag = number,
                                       .data = flow.sent,
                                       .buffers = {message(number, flow.sent), shape_.message_size}}))
            throw Objection("a send was refused");
        ++flow.sent;
    }

    void receive(std::size_t number, void* buffer) {
        receiver_.endpoint.receive({.kind = FI_TAGGED | FI_RECV,
                                    .flags = FI_COMPLETION,
                                    .tag = number,
                                    .buffers = {buffer, shape_.message_size}});
    }

    void on_received(const rdm::Completion& completion, const rdm::Failure& failure) {
        const std::size_t number = completion.entry.tag;
        Flow& flow = flows_.at(number);
        if (failure.error != 0 || std::memcmp(completion.entry.buf, message(number, completion.entry.data),
                                              shape_.message_size) != 0)
            throw Objection("a message failed, or has wrong bytes");
        received_ += shape_.message_size;
        any_finished_ |= ++flow.received == flow.wanted;
        receive(number, completion.entry.buf);
    }

    Shape shape_;
    std::vector<std::byte> pattern_ = std::vector<std::byte>(shape_.message_size + variants);
    SimulatedHost receiver_;
    std::vector<Flow> flows_;
    std::uint64_t received_ = 0;
    bool any_finished_ = false;
};

}  // namespace srd::test
