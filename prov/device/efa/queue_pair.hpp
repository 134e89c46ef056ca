// The links of one hardware queue pair, and which packet belongs to which.
#pragma once

#include "device/efa/link.hpp"
#include "device/link_table.hpp"

namespace srd::efa {

class EfaQueuePair final : public QueuePair, private WorkEvents {
public:
    EfaQueuePair(const QueuePairContext& context, EfaDevice& device);
    EfaQueuePair(const QueuePairContext& context, EfaDevice& device, std::uint32_t qkey);

    const Address& address() const override { return shared_.address; }
    Link* connect(const Name& peer) override;
    bool poll(Depth depth) override;
    Time arm() override { return std::min(queues_->arm(), shared_.timers.next()); }
    int descriptor() const override { return queues_->descriptor(); }
    bool polls_descriptor() const override { return true; }
    bool drained() const override {
        return queues_->idle() && shared_.changed.empty() && shared_.starved.empty();
    }
    void say_goodbye() override;
    bool orders_blocks() const override { return queues_->orders_blocks(); }

private:
    void on_completion(Work& work, Status status) override { work.link->on_completion(work, status); }
    bool on_postponed(Work& work) override { return work.link->on_postponed(work); }
    void on_receive(const Received& received) override;
    // These give false for a packet that no correct peer of ours sent.
    bool dispatch(const Received& received);
    bool on_hello(const Received& received, const EfaHeader& header, Bytes body);
    bool on_labelled(const Received& received, LinkId id);
    bool on_datagram(Bytes body);
    bool on_immediate(Received received);
    void on_unknown_link(const Received& received, const EfaHeader& header, Bytes body);
    void on_other_version(const Received& received, const EfaHeader& header, Bytes body);

    std::optional<Place> source_of(const Received& received) const;
    EfaLink& add_link(const Address& peer);
    void remove_link(EfaLink& link);
    EfaLink* accept_link(const Address& peer);
    void turn_away(const Place& peer, const EfaHeader& cause, Status status);
    void knock_on_idle_links();
    void end_predecessors(const Address& proved);

    Shelf shelf_;             // before the links, whose lists lead into it
    WriteRoom write_room_{};  // which they give back
    // Before the queues, so that they go after them: the device may use their handles and windows until then.
    LinkTable<EfaLink, LinkId, Label::link_bits> links_;
    std::unique_ptr<WorkQueues> queues_;
    EfaLinkContext shared_;
    // Of our links' address handles, so that an immediate needs no lock.
    struct SharedGid {
        Gid gid{};
        std::size_t links = 0;
    };
    std::unordered_map<std::uint16_t, SharedGid> gids_;
    List<EfaLink, InRota> rota_;
    bool leaving_ = false;
};

}  // namespace srd::efa
