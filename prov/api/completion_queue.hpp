#pragma once

#include "api/domain.hpp"
#include "api/limits.hpp"
#include "api/wait_object.hpp"
#include "progress/poll_set.hpp"

namespace srd::api {

// As fi_cq_strerror. `peer` may be empty.
const char* explain_status(int number, const char* peer, char* buffer, std::size_t size);

class alignas(cache_line) QueueHandle final : public DomainObject<QueueHandle, fid_cq, FI_CLASS_CQ> {
public:
    QueueHandle(Domain& domain, fi_cq_attr& attributes, void* context);

    rdm::CompletionQueue& core() { return core_; }
    progress::PollSet& poll_set() { return poll_set_; }

    // `Entry` is that of the queue's format.
    template <class Entry>
    ssize_t read(void* entries, std::size_t count, fi_addr_t* sources);
    template <class Entry>
    ssize_t wait_and_read(void* entries, std::size_t count, fi_addr_t* sources, const void* condition,
                          int timeout_ms);
    ssize_t read_error(fi_cq_err_entry& entry);
    void signal();
    // Whether the program may block on the descriptor.
    bool try_wait();
    void control(int command, void* argument) { wait_object_.control(command, argument, waiter_); }

private:
    template <class Entry>
    ssize_t take(void* entries, std::size_t count, fi_addr_t* sources);
    Bytes describe_peer(const rdm::Failure& failure);

    bool has_threshold_;
    WaitObject wait_object_;
    rdm::Waiter waiter_;
    rdm::CompletionQueue core_{waiter_};
    progress::PollSet poll_set_;
    unsigned short_reads_ = 0;
    std::uint64_t signals_ = 0;
    bool signal_pending_ = false;  // the last one has not yet ended a wait
    std::array<char, limits::error_data_size> error_data_{};
    WaitSet::Membership membership_;
};

}  // namespace srd::api
