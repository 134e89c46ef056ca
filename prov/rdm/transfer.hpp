// Payloads that take more than one packet, whoever asked for them, and those of one session.
//
// A message, a write and a read differ only in who is the source, and in whom a transfer tells when it has
// ended: its client. assembly.hpp has the payloads that come unasked, and rendezvous.hpp the rest.
#pragma once

#include "memory/lease.hpp"
#include "memory/region_users.hpp"
#include "rdm/channel.hpp"

namespace srd::rdm {

class Census;
class Transfers;
struct InQueue;

class Transfer : public Hook<>, public Hook<InQueue>, public Hook<ByRegion> {
public:
    // `report.length` is that of the whole payload, which may be more than the buffers take.
    Transfer(Transfers& transfers, const Report& report, const Buffers& buffers);
    virtual ~Transfer() = default;

    PoolId id() const { return id_; }
    std::uint64_t region_key() const { return buffers_.region_key(); }

protected:
    friend Transfers;

    // The client is told, and the transfer destroyed, once nothing can touch the buffers. That may be at
    // once.
    void end(Status status);
    virtual void finish(const Report& report, Status status) = 0;
    // While it is ending: whether nothing can. If not, it has seen to it that it is asked again.
    virtual bool settle() { return true; }
    // Once it has settled, and there is room for a reply.
    virtual void tell_partner() {}
    // The buffers are to go back to the program.
    virtual void revoke() { end(Status::local_access); }
    // The same while their region stays open.
    virtual void abandon() { revoke(); }
    // Whether a closing endpoint still sees it through. The program takes an inject for sent.
    virtual bool outlasts_close() const { return (report_.flags & FI_INJECT) != 0; }
    virtual fi_srd_wait waits_for() const { return FI_SRD_WAIT_DATA; }
    // At the front of a queue. False if it must stay there and wait. `budget` is of bytes to push.
    virtual bool advance(std::size_t& /*budget*/) { return false; }

    virtual void on_segment(Bytes /*payload*/) { out_of_place(); }
    virtual void on_offer(const wire::Offer& /*offer*/) { out_of_place(); }
    virtual void on_pull(const wire::Pull& /*pull*/) { out_of_place(); }
    virtual void on_data(std::uint64_t /*offset*/, Bytes /*payload*/) { out_of_place(); }
    virtual void on_written(std::uint64_t /*length*/) { out_of_place(); }
    virtual void on_done(Status /*status*/) { out_of_place(); }
    virtual void on_rdma_done(Status /*status*/) {}
    [[noreturn]] static void out_of_place() { throw wire::Violation{"a packet does not suit its transfer"}; }

    Channel& channel() const;
    std::uint64_t length() const { return report_.length; }
    std::size_t wanted() const { return std::min(report_.length, buffers_.size()); }

    Transfers& transfers_;
    Report report_;
    Buffers buffers_;
    Status status_ = Status::ok;  // the first failure
    bool ending_ = false;
    std::size_t copying_ = 0;  // bytes that RDMA is moving

private:
    PoolId id_ = PoolId::none;
    Time seen_{};
    LongWait long_wait_;
};

// Room for a transfer of any kind, so that one pool can set room aside and give each an id.
class TransferSlot {
public:
    template <class Kind, class... Arguments>
    explicit TransferSlot(std::in_place_type_t<Kind>, Arguments&&... arguments)
        : transfer_(new (storage_) Kind(std::forward<Arguments>(arguments)...)) {
        static_assert(sizeof(Kind) <= sizeof storage_);
    }
    TransferSlot(const TransferSlot&) = delete;
    TransferSlot& operator=(const TransferSlot&) = delete;
    ~TransferSlot() { transfer_->~Transfer(); }

    Transfer& get() const { return *transfer_; }

private:
    alignas(std::max_align_t) std::byte storage_[576];
    Transfer* transfer_;
};

class Transfers {
public:
    // Those of all of an endpoint's sessions.
    class Table {
    public:
        // False until nothing touches the region's memory.
        [[nodiscard]] bool revoke(const MemoryOwner& region);
        std::size_t size() const { return slots_.size(); }
        // Gives the bytes that it freed.
        std::size_t trim();

    private:
        friend Transfers;

        Pool<TransferSlot> slots_;
        RegionUsers<Transfer> by_region_;
    };

    Transfers(Table& table, Channel& channel) : table_(table), channel_(channel) {}

    Channel& channel() const { return channel_; }

    // Afterwards the next open() cannot fail.
    void reserve() { table_.slots_.reserve(); }
    // `client` has finish(report, status).
    template <class Kind, class Client>
    Kind& open(const Report& report, const Buffers& buffers, const Client& client) {
        struct WithClient final : Kind {
            WithClient(Transfers& transfers, const Report& report, const Buffers& buffers,
                       const Client& client)
                : Kind(transfers, report, buffers), client(client) {}
            void finish(const Report& report, Status status) override { client.finish(report, status); }
            Client client;
        };
        TransferSlot& slot =
            table_.slots_.create(std::in_place_type<WithClient>, *this, report, buffers, client);
        slot.get().id_ = Pool<TransferSlot>::id_of(slot);
        table_.by_region_.add(slot.get());
        all_.push_back(slot.get());
        return static_cast<Kind&>(slot.get());
    }
    // For one that never began. Its client is not told.
    void discard(Transfer& transfer) { table_.slots_.destroy(*table_.slots_.find(transfer.id_)); }

    // `memory` as the link needs it for RDMA, or empty if it cannot be had. Nothing while it is being
    // registered.
    std::optional<Slice> registered(Lease& lease, const Slice& memory, Rights rights);

    // Sinks that have bytes to ask for, and sources that have been asked.
    List<Transfer, InQueue>& fetches() { return fetches_; }
    List<Transfer, InQueue>& pushes() { return pushes_; }
    // After a poll: tells the clients of those that were ending and now can, and goes on fetching.
    void resume() {
        if (empty()) return;
        settle();
        fetch();
    }
    void fetch() { advance_all(fetches_); }
    void push() { advance_all(pushes_); }
    // Gives it the segments that come, until it ends.
    void set_assembly(Transfer& assembly) { assembly_ = &assembly; }

    // False if no transfer is taking segments.
    bool on_segment(Bytes payload);
    // For the kinds from `offer` to `done`.
    void on_packet(const wire::Header& header, Bytes body);
    void on_rdma_done(PoolId token, Status status);

    // Takes the buffers from the program's operations of these directions, but for injects. False until
    // nothing touches them.
    [[nodiscard]] bool abandon(std::uint64_t directions);
    void begin_closing();
    // With `link_failed`, no RDMA is under way any more.
    void end_all(Status status, bool link_failed);
    bool empty() const { return all_.empty(); }
    bool is_settling() { return !empty() && all_.front()->ending_; }
    void describe(Census& census);

private:
    friend Transfer;

    void advance_all(List<Transfer, InQueue>& queue);
    void settle();
    bool try_finish(Transfer& transfer);
    Transfer* find(PoolId id);
    void turn_down(PoolId partner);

    Table& table_;
    Channel& channel_;
    List<Transfer> all_;  // those that are ending first
    List<Transfer, InQueue> fetches_;
    List<Transfer, InQueue> pushes_;
    Transfer* assembly_ = nullptr;
};

inline Channel& Transfer::channel() const { return transfers_.channel(); }

}  // namespace srd::rdm
