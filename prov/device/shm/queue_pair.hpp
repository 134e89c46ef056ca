// Queue pairs between the processes of one host.
//
// A few busy links are polled directly. The others ask their writers to ring the bell, so a poll costs the
// same however many there are. So do the links that have long waited for their readers. Such a request can be
// missed while it settles, and hence a link is looked at once more afterwards.
#pragma once

#include <array>
#include <memory>

#include "device/queue_pair.hpp"
#include "device/shm/link.hpp"

namespace srd::shm {

class ShmQueuePair final : public QueuePair {
public:
    // `name` is that of the endpoint's network queue pair, which makes it unique.
    ShmQueuePair(const QueuePairContext& context, const Name& name);

    const Address& address() const override { return address_; }
    Link* connect(const Name& name) override;

    bool poll(Depth depth) override;
    Time arm() override;
    int descriptor() const override { return shared_.poller.get(); }
    bool polls_descriptor() const override { return false; }
    bool drained() const override { return shared_.closed.empty(); }
    void say_goodbye() override;

private:
    // Setting links up and taking them down: connections.cpp
    ShmLink& add_link(ShmLink::State state, Descriptor socket, const Address& peer);
    void file_under_peer(ShmLink& link);
    bool handle_descriptors();
    void accept_link();
    void turn_away_callers();
    void stop_listening();
    void handle_event(ShmLink& link);
    void handle_hello(ShmLink& accepted, ReceivedGreeting& hello);
    void handle_welcome(ShmLink& link, ReceivedGreeting& welcome);
    void handle_confirmation(ShmLink& link);
    void greet(ShmLink& link);
    void call_again(ShmLink& link);
    void put_off(ShmLink& link);
    void greet_again();
    void end_predecessors(const Address& proved);
    void drain_and_fail(ShmLink& link, Status status);
    bool try_to_fail(ShmLink& link);
    void fail(ShmLink& link, Status status);
    std::uint64_t window_table() const;

    // Moving packets: queue_pair.cpp
    bool drain(ShmLink& link);
    [[gnu::noinline]] bool answer_bell();
    [[gnu::noinline]] bool wake_writers();
    [[gnu::noinline]] bool run_copies();
    [[gnu::noinline]] void stop_polling_idle_links();
    void stop_polling(ShmLink& link);
    [[gnu::noinline]] void give_back_what_is_idle();
    bool may_hold_what_is_idle() const { return !shared_.wide.empty() || !shared_.ipc_readers.empty(); }
    [[gnu::noinline]] bool do_chores();
    bool revisit(ShmLink& link);
    void remove_closed_links();

    QueuePairContext context_;
    ShmLinkContext shared_;
    Descriptor bell_memory_;
    Mapping bell_mapping_;
    Bell& bell_;
    List<ShmLink, Polled> polled_;
    unsigned polled_count_ = 0;
    unsigned polls_ = 0;
    std::uint32_t sleeps_ = 0;

    Time settled_at_{};  // until then, a request for the bell may have been missed
    Time give_back_at_{};

    Address address_;
    Alternates alternates_;
    Greeter greeter_{context_, address_, "shared-memory", layout_version};
    Descriptor listener_;
    Descriptor own_process_;
    Descriptor spare_;  // given up for a moment when no other is free
    List<ShmLink, Ungreeted> ungreeted_;
    Time greet_again_at_{};

    std::array<List<ShmLink, InBellGroup>, 64> bell_groups_;
    std::size_t links_made_ = 0;
    ShmLinks links_;
};

}  // namespace srd::shm
