// The driver: one opening of a device, and the objects that its commands make.
#pragma once

#include "command.hpp"
#include "queue_pair.hpp"

namespace efasim {

class EmulatedNic;

// How much of a device's limits is taken.
struct Usage {
    std::size_t protection_domains = 0;
    std::size_t regions = 0;
    std::size_t peers = 0;
    std::size_t completion_queues = 0;
    std::size_t queue_pairs = 0;
};

class UserContext {
public:
    // The program owns `file`, which is both its command descriptor and the memory of the rings.
    UserContext(EmulatedNic& nic, unsigned device, int file) : nic_(nic), device_(device), file_(file) {}
    UserContext(const UserContext&) = delete;
    ~UserContext();

    unsigned device() const { return device_; }
    void add_to(Usage& usage) const;
    std::size_t locked_bytes() const { return locked_bytes_; }
    void lose_pages_to_child();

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
    // Gives its key.
    std::uint32_t add_region(const ib_uverbs_reg_mr& request, std::optional<int> dma_buffer);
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

    std::unique_ptr<Wire> open_wire();
    Usage usage() const;

    EmulatedNic& nic_;
    unsigned device_;
    int file_;
    std::uint32_t last_handle_ = 0;
    Table<Domain> domains_;
    Table<Domain> regions_;  // a region's handle is its key
    std::vector<std::uint32_t> keys_to_reuse_;
    std::size_t locked_bytes_ = 0;
    Table<AddressHandle> address_handles_;
    Table<std::shared_ptr<EventChannel>> channels_;  // by the program's descriptor
    Table<std::shared_ptr<EmulatedCq>> completion_queues_;
    Table<std::unique_ptr<EmulatedQp>> queue_pairs_;
};

}  // namespace efasim
