// The links of one hardware queue pair, and which packet belongs to which.
#pragma once

#include "device/efa/link.hpp"
#include "device/link_table.hpp"

namespace srd::efa {

class EfaQueuePair final : public QueuePair, private WorkEvents {
public:
    EfaQueuePair(const QueuePairContext& context, EfaDevice& device);

    const Address& address() const override { return commons_.address; }
    Link* connect(const Address& peer) override;
    bool poll(Depth depth) override;
    Time arm() override { return queues_->arm(); }
    int descriptor() const override { return queues_->descriptor(); }
    bool polls_descriptor() const override { return true; }
    bool drained() const override {
        return queues_->idle() && commons_.changed.empty() && commons_.starved.empty();
    }
    void say_goodbye() override;

private:
    EfaQueuePair(const QueuePairContext& context, EfaDevice& device, std::uint32_t qkey);

    void on_completion(Work& work, Status status) override { work.link->on_completion(work, status); }
    void on_receive(const Received& received) override;
    void on_hello(const Received& received, const Header& header, Bytes body);
    void on_datagram(const Header& header, Bytes body);
    void on_immediate(const Received& received);
    void turn_away(const Received& received, const Header& header, Status status);

    EfaLink* accept_link(const Address& peer);
    EfaLink* find_open_link(const Address& peer);

    // Before the queues, so that they go after them: the device may use their handles and windows until then.
    LinkTable<EfaLink, LinkId> links_;
    std::unique_ptr<WorkQueues> queues_;
    LinkCommons commons_;
    bool leaving_ = false;
};

}  // namespace srd::efa
