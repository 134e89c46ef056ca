// One hardware queue pair with its completion queue and registered buffers. It knows nothing of links.
#pragma once

#include <vector>

#include "base/descriptor.hpp"
#include "base/list.hpp"
#include "device/efa/device.hpp"

namespace srd::efa {

class EfaLink;

// One entry of the send queue.
struct Work : Hook<> {
    EfaLink* link = nullptr;
    ibv_ah* address_handle = nullptr;
    std::uint16_t qpn = 0;
    std::uint32_t qkey = 0;

    MutableBytes buffer;       // its own, registered: holds a packet, or bounces small RDMA
    std::size_t size = 0;      // of what the buffer holds
    std::uint64_t number = 0;  // of the packet, on its link
    Bytes payload;             // borrowed, and sent after what the buffer holds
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
};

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
    // Of each queue. Together they take about 4.5 MiB of locked memory, or are shorter if that is refused.
    static constexpr std::uint32_t max_depth = 256;

    WorkQueues(EfaDevice& device, const QueuePairContext& context, std::uint32_t qkey);

    std::uint16_t qpn() const { return qpn_; }
    std::uint16_t region_qpn() const { return region_qpn_; }
    std::size_t packet_size() const { return packet_size_; }
    // The device has put the queue pair into its error state, or has itself failed.
    bool broken() const { return broken_; }

    // The work that the next stage() will take; null if there is none.
    Work* next_free() { return free_.front(); }
    std::size_t free_count() const { return send_depth_ - in_use_; }
    void stage(Work& work);
    void ring_doorbell();
    bool idle() const { return in_use_ == 0; }

    std::size_t receives_posted() const { return receive_depth_; }
    // For on_receive(): its buffer is not posted again until it is given back.
    void withhold_buffer() { withheld_ = true; }
    void give_back(std::uint32_t buffer) { post_receives({&buffer, 1}); }

    // Stands for all that the device has received so far.
    enum class Horizon : std::uint64_t {};
    Horizon horizon() const { return Horizon{receives_read_ + receive_depth_}; }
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

    void register_buffers();
    Owned<ibv_cq_ex> create_completion_queue(ibv_comp_channel* channel);
    Owned<ibv_qp> create_queue_pair(const ProtectionDomain& domain, std::uint32_t sends,
                                    std::uint32_t receives, std::uint32_t qkey) const;
    void write_request(const Work& work);
    void post_receives(std::span<const std::uint32_t> indices);
    MutableBytes receive_buffer(std::size_t index) const;
    Completion read_completion();
    void complete(WorkEvents& events, Work& work, Status status);
    bool may_retry(const Work& work) const;
    void retry_later(Work& work);
    void stage_due_retries();
    Time check_at() const;
    void abandon_work(WorkEvents& events);

    EfaDevice& device_;
    QueuePairContext context_;
    std::size_t packet_size_;
    std::size_t buffer_size_;
    std::uint32_t send_depth_;
    std::uint32_t receive_depth_;
    bool broken_ = false;
    bool withheld_ = false;
    bool has_interrupts_ = true;
    Time read_at_{};
    Time checked_at_ = never;  // or since when work has been waited for
    // Finding the completion queue empty counts as a whole receive queue.
    std::uint64_t receives_read_ = 0;
    std::uint64_t receives_handled_ = 0;

    Mapping buffers_;
    SharedRegistration registration_;
    std::vector<Work> works_;
    List<Work> free_;
    List<Work> staged_;
    List<Work> refused_;
    List<Work> retrying_;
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
