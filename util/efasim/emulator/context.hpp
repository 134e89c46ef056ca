// The driver: one opening of a device, and the objects that its commands make.
#pragma once

#include "command.hpp"
#include "queue_pair.hpp"
#include "regions.hpp"

namespace efasim {

class EmulatedNic;

class UserContext {
public:
    // The program owns `file`, which is both its command descriptor and the memory of the rings.
    UserContext(EmulatedNic& nic, unsigned device, int file) : nic_(nic), file_(file), opening_(device) {}
    UserContext(const UserContext&) = delete;
    ~UserContext();

    bool is_down(Time now) const { return opening_.state().is_down(now); }
    Regions& regions() { return regions_; }
    const Regions& regions() const { return regions_; }

    // Shows the program what has completed, or that the device has gone.
    void publish() const;
    // Throws the errno with which the driver would refuse.
    void execute(const Command& command);

    template <class Object>
    using Table = std::map<std::uint32_t, Object>;  // by handle

    const Table<std::unique_ptr<EmulatedQp>>& queue_pairs() const { return queue_pairs_; }
    const Table<std::shared_ptr<EmulatedCq>>& completion_queues() const { return completion_queues_; }

private:
    // Whatever depends on a protection domain or a completion queue shares it, which keeps it from being
    // destroyed.
    using Domain = std::shared_ptr<EmulatedPd>;
    struct AddressHandle {
        Domain domain;
        DeviceId peer;
    };

    void allocate_domain(const Command& command);
    void deallocate_domain(const Command& command);
    void register_region(const Command& command);
    void register_dma_buffer(const Command& command);
    void query_region(const Command& command);
    void deregister_region(const Command& command);
    void create_address_handle(const Command& command);
    void destroy_address_handle(const Command& command);
    void create_channel(const Command& command);
    template <class WorkRequest>
    void create_cq(const Command& command);
    void destroy_cq(const Command& command);
    template <class WorkRequest>
    void create_qp(const Command& command);
    void modify_qp(const Command& command);
    void query_qp(const Command& command);
    void destroy_qp(const Command& command);
    void create_counter(const Command& command);
    void modify_counter(const Command& command);
    void attach_counter(const Command& command);
    void destroy_counter(const Command& command);

    std::unique_ptr<Wire> open_wire();

    EmulatedNic& nic_;
    int file_;
    Opening opening_;
    std::uint32_t last_handle_ = 0;
    Table<Domain> domains_;
    Regions regions_{opening_};
    Table<AddressHandle> address_handles_;
    Table<std::shared_ptr<EventChannel>> channels_;  // by the program's descriptor
    Table<std::shared_ptr<EmulatedCq>> completion_queues_;
    Table<std::shared_ptr<EmulatedCounter>> counters_;
    Table<std::unique_ptr<EmulatedQp>> queue_pairs_;
};

}  // namespace efasim
