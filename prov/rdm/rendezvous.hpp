// Payloads that stay where they are until they are fetched. The source announces one, with a window if it
// can. The sink then reads it by RDMA, or pulls it, which has the source push it in packets or write it by
// RDMA.
#pragma once

#include "rdm/packer.hpp"
#include "rdm/transfer.hpp"

namespace srd::rdm {

// What the kinds below have in common: memory that a device may be using.
class RdmaTransfer : public Transfer {
public:
    using Transfer::Transfer;

protected:
    enum class Copy { started, later, impossible };

    // Starts RDMA on the bytes from `next_` on, and leaves its queue until that is done.
    Copy copy(Direction direction, std::uint64_t window_start = 0);
    // Moves `next_` past the bytes that it moved, and gives how many. After a failure, packets carry the
    // rest.
    std::size_t end_copy(Status status);
    // Shuts our window, and ends the lease.
    bool release_memory(Direction exposed_for);

    PoolId partner_ = PoolId::none;  // the peer's side
    std::uint64_t next_ = 0;         // the bytes that this side has yet to move or ask for...
    std::uint64_t end_ = 0;          // ...end here
    Window exposed_;                 // our buffers, to the peer
    Window remote_;                  // the peer's, to us
    Lease lease_;
};

class Source : public RdmaTransfer {
public:
    using RdmaTransfer::RdmaTransfer;

    // Whether a payload is better announced than sent behind these headers.
    static bool is_long(const Link& link, const Buffers& buffers, std::size_t headers);
    // The memory for a window, which is empty if there is to be none. Nothing while `lease` is being
    // acquired.
    static std::optional<Slice> prepare(Transfers& transfers, Lease& lease, const Buffers& buffers);
    // For our own request, with what prepare() gave. It then waits to be pulled, or for `done`.
    const Window& announce(const Slice& memory, Lease lease);
    // For a peer's read, whose sink is known.
    void serve(PoolId sink);

private:
    enum class Stage : std::uint8_t { offering, announced, pushing, delivering };

    // Whether its region's registration serves as one.
    static bool has_window(const Link& link, const Buffers& buffers);
    bool advance(std::size_t& budget) override;
    bool offer();
    bool push(std::size_t& budget);
    void on_pull(const wire::Pull& pull) override;
    void on_done(Status status) override;
    void on_rdma_done(Status status) override;
    void revoke() override;
    void abandon() override;
    bool is_in_regions_window() const { return exposed_ && !lease_ && buffers_.slice_at(0).owner; }
    bool settle() override;
    void tell_partner() override;
    fi_srd_wait waits_for() const override;

    Packer packer_;
    std::uint64_t window_start_ = 0;  // the byte at which `remote_` begins
    std::optional<Ticket> loan_;
    std::weak_ptr<const void> closing_region_;
    Stage stage_ = Stage::announced;
    bool awaits_done_ = true;  // a reader that was made no offer does not know whom to tell
};

class Sink : public RdmaTransfer {
public:
    Sink(Transfers& transfers, const Report& report, const Buffers& buffers)
        : RdmaTransfer(transfers, report, buffers), missing_(wanted()) {}

    // For a payload that has been announced. Without this, it waits for the offer or the data of our read.
    void begin(PoolId source, const Window& window);

private:
    bool advance(std::size_t& budget) override;
    bool plan();
    void pull(std::uint64_t begin, const Window& window);
    void on_offer(const wire::Offer& offer) override;
    void on_data(std::uint64_t offset, Bytes payload) override;
    void on_written(std::uint64_t length) override;
    void on_done(Status status) override;
    void on_rdma_done(Status status) override;
    void check_asked(std::uint64_t count) const;
    void count_arrived(std::uint64_t count);
    bool settle() override;
    void tell_partner() override;

    Staging staging_;
    std::uint64_t missing_;
    std::optional<FetchMethod> method_;
};

// A program's read or write that the device does whole, without the target's help.
class DirectAccess : public RdmaTransfer {
public:
    using RdmaTransfer::RdmaTransfer;

    // Nothing unless the link can. Its `local` may yet need a registration.
    static std::optional<Rdma> plan(const Abilities& link, const wire::Access& access, const Buffers& buffers,
                                    WriteOrder order);
    // False if the link is full. Otherwise it has taken the lease.
    bool start(Rdma rdma, Lease& lease);

private:
    void on_rdma_done(Status status) override {
        copying_ = 0;
        end(status);
    }
    bool settle() override { return release_memory(Direction::read); }
};

}  // namespace srd::rdm
