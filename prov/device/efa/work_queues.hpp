// One hardware queue pair with its completion queue and registered buffers. It knows nothing of links.
#pragma once

#include <array>
#include <deque>

#include "base/list.hpp"
#include "device/efa/device.hpp"
#include "device/efa/label.hpp"
#include "device/efa/packet_buffers.hpp"

namespace srd::efa {

class EfaLink;
// Tags of a link's lists.
struct Unacked;
struct Borrowing;

// One entry of the send queue.
struct Work : Hook<>, Hook<Unacked>, Hook<Borrowing> {
    std::uint32_t index = 0;
    EfaKind kind = EfaKind::data;
    std::optional<Label> label;
    EfaLink* link = nullptr;
    ibv_ah* address_handle = nullptr;
    std::uint16_t qpn = 0;
    std::uint32_t qkey = 0;

    MutableBytes buffer;       // its own, registered: holds a packet, or bounces small RDMA
    std::size_t size = 0;      // of what the buffer holds
    std::size_t skipped = 0;   // of that, at its front
    std::uint64_t number = 0;  // of the packet, on its link
    Slice payload{};           // borrowed, and sent after what the buffer holds
    std::optional<Rdma> rdma;
    SharedRegistration registration;  // of the payload, or of RDMA memory that is not bounced

    Status refusal = Status::ok;  // of a request that never reached the device
    Duration waited{};            // for a receiver that was not ready
    Time retry_at{};
};

struct Received {
    // The number of our address handle for the source. If we have none, some devices give its GID.
    std::optional<std::uint16_t> source_handle;
    std::optional<Gid> source_gid;
    std::uint16_t source_qpn = 0;
    Bytes packet;
    std::optional<Immediate> immediate;  // then there is no packet
    std::uint32_t buffer = 0;
    std::optional<LinkId> link;  // that its label names
    bool unsolicited = false;    // an immediate that took no buffer
};

// Takes a new one to the state in which it sends. The retries are those for a receiver that is not ready.
void start_queue_pair(ibv_qp& queue_pair, std::uint32_t qkey, bool limit_retries);

class WorkEvents {
public:
    // The work is free again after this.
    virtual void on_completion(Work& work, Status status) = 0;
    // The receiver was not ready, and the work has left the device until its next try. False ends it instead.
    virtual bool on_postponed(Work& work) = 0;
    virtual void on_receive(const Received& received) = 0;

protected:
    ~WorkEvents() = default;
};

class WorkQueues {
public:
    // Each takes a buffer of about 9 KiB, in locked memory, so the queues grow to these only as they are
    // used.
    static constexpr std::uint32_t max_sends = 4096, max_receives = 8192;
    // Each takes only an entry of the completion queue.
    static constexpr std::uint32_t max_unsolicited_writes = 16384;

    WorkQueues(EfaDevice& device, const QueuePairContext& context, std::uint32_t qkey);

    std::uint16_t qpn() const { return qpn_; }
    std::uint16_t region_qpn() const { return region_qpn_; }
    std::size_t packet_size() const { return packet_size_; }
    // How many the completion queue has room for. With none, a write with data takes a receive.
    std::uint32_t unsolicited_writes() const { return unsolicited_writes_; }
    // Whether each aligned 128 bytes of a peer's write land here in ascending order.
    bool orders_blocks() const { return orders_blocks_; }
    // The device has put the queue pair into its error state, or has itself failed.
    bool broken() const { return broken_; }

    // The work that the next stage() will take; null if there is none.
    Work* next_free() { return free_.empty() ? add_works() : free_.front(); }
    std::size_t send_depth() const { return send_buffers_.capacity(); }
    std::size_t free_count() const { return send_depth() - in_use_; }
    void stage(Work& work);
    void ring_doorbell();
    bool idle() const { return in_use_ == 0; }

    std::size_t receives_posted() const { return receive_buffers_.count(); }
    // For on_receive(): its buffer is not posted again until it is given back.
    void withhold_buffer() {
        withheld_ = true;
        ++withheld_count_;
    }
    void give_back(std::uint32_t buffer) {
        --withheld_count_;
        repost(buffer);
    }

    // Stands for all that the device has received so far.
    enum class Horizon : std::uint64_t {};
    Horizon horizon() const { return Horizon{receives_read_ + most_unread()}; }
    bool has_handled(Horizon horizon) const { return Horizon{receives_handled_} >= horizon; }

    bool poll(WorkEvents& events);
    // By when the completions that are being handled had come.
    Time read_at() const { return read_at_; }
    Time arm();
    int descriptor() const { return channel_->fd; }
    // What takes a system call: reads the interrupts, and checks on a device that has fallen silent.
    void attend(WorkEvents& events);

private:
    struct Completion;
    static constexpr std::size_t most_reposted = 128;
    // Before each receive buffer.
    static constexpr std::size_t headroom = round_up(Label::headroom, cache_line);

    // With the two entries of the queue pair for regions.
    std::uint32_t most_posted() const {
        return static_cast<std::uint32_t>(send_depth() + receive_buffers_.capacity() + 2);
    }
    std::size_t most_unread() const { return receives_posted() + unsolicited_writes_; }

    Work* add_works() noexcept;
    void add_receives(std::size_t more);
    Owned<ibv_cq_ex> create_completion_queue(ibv_comp_channel* channel);
    Owned<ibv_qp> create_queue_pair(const ProtectionDomain& domain, std::uint32_t sends,
                                    std::uint32_t receives, std::uint32_t qkey) const;
    void write_request(const Work& work);
    void set_buffers(const Work& work);
    std::size_t repost_size() const { return std::min(most_reposted, receives_posted() / 2); }
    void repost(std::uint32_t buffer);
    void post_receives();
    Completion read_completion();
    bool read_packet(Received& received);
    void complete(WorkEvents& events, Work& work, Status status);
    bool may_retry(const Work& work) const;
    void retry_later(Work& work);
    void stage_due_retries();
    bool read_interrupts();
    bool has_stopped();
    Time check_at() const;
    void abandon_work(WorkEvents& events);

    EfaDevice& device_;
    QueuePairContext context_;
    std::size_t packet_size_;
    std::size_t buffer_size_;
    bool broken_ = false;
    bool withheld_ = false;
    bool has_interrupts_ = true;
    bool orders_blocks_ = false;
    std::uint32_t unsolicited_writes_ = 0;
    std::size_t withheld_count_ = 0;
    Time read_at_{};
    Time checked_at_ = never;  // or since when work has been waited for
    // Finding the completion queue empty counts as reading all that it can hold.
    std::uint64_t receives_read_ = 0;
    std::uint64_t receives_handled_ = 0;
    std::size_t receives_in_a_row_ = 0;  // since it was last empty

    PacketBuffers send_buffers_;
    PacketBuffers receive_buffers_;
    std::array<std::uint32_t, most_reposted> unposted_{};  // receive buffers, which then share a doorbell
    std::size_t unposted_count_ = 0;
    std::deque<Work> works_;
    List<Work> free_;
    List<Work> staged_;
    List<Work> refused_;
    List<Work> retrying_;
    std::size_t retrying_count_ = 0;
    Time retry_at_ = never;
    std::size_t in_use_ = 0;

    // Last, so that the device stops before the memory above goes.
    Owned<ibv_comp_channel> channel_;
    efadv_cq* source_reporter_ = nullptr;
    Owned<ibv_cq_ex> completions_;
    Owned<ibv_qp> region_queue_pair_;  // a mere target of RDMA, in the strict protection domain
    Owned<ibv_qp> queue_pair_;         // null once the device has failed
    ibv_qp_ex* sends_;
    std::uint16_t qpn_;
    std::uint16_t region_qpn_;
};

}  // namespace srd::efa
