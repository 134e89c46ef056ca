// Posting work and reading completions.
#include "device/efa/work_queues.hpp"

#include <endian.h>
#include <fcntl.h>

#include "base/log.hpp"

namespace srd::efa {
namespace {

constexpr std::size_t batch_size = 32;
// In a wr_id, beside the buffer's index. That of an unsolicited write is 0.
constexpr std::uint64_t receive_mark = 1ULL << 32, send_mark = 2ULL << 32;
constexpr std::uint16_t no_address_handle = 0xffff;

constexpr Duration first_back_off = 50us;
constexpr Duration longest_back_off = 20ms;  // unless so many wait that their tries would be a flood
// Without interrupts, a sleeper looks again after an eighth of the time since the last completion.
constexpr Duration shortest_nap = 50us, longest_nap = 10ms;
// A device that has failed completes nothing, and only a command shows it.
constexpr Duration silence_before_check = 500ms;

ibv_sge scatter_entry(Bytes memory, const Registration& registration) {
    return {registration.device_address(memory.data()), static_cast<std::uint32_t>(memory.size()),
            registration.local_key};
}

}  // namespace

struct WorkQueues::Completion {
    std::uint64_t id;
    Status status;
    Received received;
};

void WorkQueues::stage(Work& work) {
    // Early, so that links learn of a refusal while their shares still leave some.
    if (4 * ++in_use_ >= 3 * send_buffers_.count()) send_buffers_.grow(send_buffers_.count());
    if (!queue_pair_) work.refusal = Status::flushed;
    work.waited = {};
    (work.refusal == Status::ok ? staged_ : refused_).push_back(work);
}

void WorkQueues::ring_doorbell() {
    if (staged_.empty()) return;
    ibv_wr_start(sends_);
    for (const Work& work : staged_) write_request(work);
    const int error = ibv_wr_complete(sends_);
    if (error != 0) log::warn("the EFA device refused a batch of work with errno ", error);
    // One bad request cancels its whole batch.
    while (Work* work = staged_.pop_front()) {
        if (error == 0) continue;
        work->refusal = error == EOPNOTSUPP ? Status::unsupported : Status::internal_error;
        refused_.push_back(*work);
    }
}

void WorkQueues::write_request(const Work& work) {
    sends_->wr_id = send_mark | work.index;
    sends_->wr_flags = IBV_SEND_SIGNALED;
    if (!work.rdma) {
        work.label ? ibv_wr_send_imm(sends_, htobe32(work.label->immediate())) : ibv_wr_send(sends_);
        set_buffers(work);
    } else {
        const Rdma& rdma = *work.rdma;
        const auto key = static_cast<std::uint32_t>(rdma.remote.key);
        const std::uint64_t address = rdma.remote.address + rdma.offset;
        if (rdma.direction == Direction::read)
            ibv_wr_rdma_read(sends_, key, address);
        else if (rdma.immediate)
            ibv_wr_rdma_write_imm(sends_, key, address, htobe32(*rdma.immediate));
        else
            ibv_wr_rdma_write(sends_, key, address);
        const ibv_sge entry = work.registration ? scatter_entry(rdma.local.bytes(), *work.registration)
                                                : scatter_entry(work.buffer.first(rdma.local.size),
                                                                send_buffers_.registration_of(work.index));
        ibv_wr_set_sge_list(sends_, 1, &entry);
    }
    ibv_wr_set_ud_addr(sends_, work.address_handle, work.qpn, work.qkey);
}

// Of a send.
void WorkQueues::set_buffers(const Work& work) {
    const MutableBytes own = work.buffer.first(work.size).subspan(work.skipped);
    const bool gathers = work.payload.size > 0;
    if (!gathers && own.size() <= device_.info().inline_size) {
        ibv_wr_set_inline_data(sends_, own.data(), own.size());
        ++context_.stats.efa_packets_inlined;
    } else {
        const ibv_sge entries[] = {
            scatter_entry(own, send_buffers_.registration_of(work.index)),
            gathers ? scatter_entry(work.payload.bytes(), *work.registration) : ibv_sge{}};
        ibv_wr_set_sge_list(sends_, 1 + gathers, entries);
    }
}

void WorkQueues::repost(std::uint32_t buffer) {
    unposted_[unposted_count_++] = buffer;
    if (unposted_count_ >= repost_size()) post_receives();
}

void WorkQueues::post_receives() {
    const std::size_t count = std::exchange(unposted_count_, 0);
    if (count == 0 || broken_) return;
    std::array<ibv_sge, most_reposted> buffers;
    std::array<ibv_recv_wr, most_reposted> requests;
    for (std::size_t at = 0; at < count; ++at) {
        const std::uint32_t index = unposted_[at];
        buffers[at] =
            scatter_entry(receive_buffers_[index].subspan(headroom), receive_buffers_.registration_of(index));
        requests[at] = {receive_mark | index, at + 1 < count ? &requests[at + 1] : nullptr, &buffers[at], 1};
    }
    ibv_recv_wr* refused = nullptr;
    broken_ = ibv_post_recv(queue_pair_.get(), requests.data(), &refused) != 0;
}

bool WorkQueues::poll(WorkEvents& events) {
    // Read out first: handling a completion posts work, and a slot is free only once the poll has ended.
    std::array<Completion, batch_size> completions;
    std::size_t count = 0;
    ibv_poll_cq_attr attributes{};
    int result = queue_pair_ ? ibv_start_poll(completions_.get(), &attributes) : ENOENT;
    if (result == 0) {
        for (; result == 0; result = ibv_next_poll(completions_.get())) {
            completions[count] = read_completion();
            receives_read_ += !(completions[count].id & send_mark);
            receives_in_a_row_ += (completions[count].id & receive_mark) != 0;
            if (++count == batch_size) break;
        }
        ibv_end_poll(completions_.get());
        read_at_ = Clock::now();
    }
    // Senders have then probably found no receive.
    const bool outrun = receives_in_a_row_ + repost_size() >= receives_posted();
    if (result == ENOENT) receives_read_ += most_unread();
    if (result == ENOENT || outrun) receives_in_a_row_ = 0;

    for (const Completion& completion : std::span(completions).first(count)) {
        const auto index = static_cast<std::uint32_t>(completion.id);
        if (completion.id & send_mark) {
            Work& work = works_[index];
            if (completion.status == Status::receiver_not_ready && may_retry(work) &&
                events.on_postponed(work))
                retry_later(work);
            else
                complete(events, work, completion.status);
            continue;
        }
        broken_ |= completion.status == Status::flushed;
        if (completion.status == Status::ok)
            events.on_receive(completion.received);
        else
            ++context_.stats.efa_bad_packets;
        if (!std::exchange(withheld_, false) && (completion.id & receive_mark)) repost(index);
    }
    receives_handled_ = receives_read_;
    if (outrun || 2 * withheld_count_ > receives_posted()) add_receives(receives_posted());
    if (withheld_count_ > 0) post_receives();  // the others may be too few to fill a batch

    const bool worked = count > 0 || !refused_.empty();
    while (Work* work = refused_.front()) complete(events, *work, work->refusal);
    if (!retrying_.empty()) stage_due_retries();
    return worked;
}

WorkQueues::Completion WorkQueues::read_completion() {
    ibv_cq_ex* const queue = completions_.get();
    Completion completion{queue->wr_id, Status::ok};
    // The status of libibverbs is no use: before rdma-core 52, a bad key and a missing AH look the same.
    if (queue->status != IBV_WC_SUCCESS) {
        const std::uint32_t number = ibv_wc_read_vendor_err(queue);
        completion.status =
            number != 0 ? Status(std::min<std::uint32_t>(number, UINT16_MAX)) : Status::internal_error;
    }
    if (completion.status != Status::ok || (completion.id & send_mark)) return completion;

    Received& received = completion.received;
    received.buffer = static_cast<std::uint32_t>(completion.id);
    received.source_qpn = static_cast<std::uint16_t>(ibv_wc_read_src_qp(queue));
    const bool is_write =
        ibv_wc_read_opcode(queue) == IBV_WC_RECV_RDMA_WITH_IMM;  // whose length is in the GID's place
    const auto handle = static_cast<std::uint16_t>(ibv_wc_read_slid(queue));
    if (handle != no_address_handle) {
        received.source_handle = handle;
    } else if (ibv_gid gid;
               !is_write && source_reporter_ && efadv_wc_read_sgid(source_reporter_, &gid) == 0) {
        received.source_gid = std::bit_cast<Gid>(gid);
    }
    received.unsolicited = !(completion.id & receive_mark);
    if (is_write)
        received.immediate = Immediate{be32toh(ibv_wc_read_imm_data(queue)), ibv_wc_read_byte_len(queue)};
    else if (!read_packet(received))
        completion.status = Status::local_length;
    return completion;
}

// False if it is shorter than its label says.
bool WorkQueues::read_packet(Received& received) {
    ibv_cq_ex* const queue = completions_.get();
    const MutableBytes memory = receive_buffers_[received.buffer].first(
        std::min(headroom + ibv_wc_read_byte_len(queue), buffer_size_));
    if (context_.datagrams || !(ibv_wc_read_wc_flags(queue) & IBV_WC_WITH_IMM)) {
        received.packet =
            memory.subspan(std::min(memory.size(), headroom + (context_.datagrams ? sizeof(ibv_grh) : 0)));
        return true;
    }
    const Label label(be32toh(ibv_wc_read_imm_data(queue)));
    const std::optional<Bytes> packet = label.restore(memory.subspan(headroom - Label::headroom));
    received.link = label.link();
    received.packet = packet.value_or(Bytes());
    return packet.has_value();
}

void WorkQueues::complete(WorkEvents& events, Work& work, Status status) {
    work.Hook<>::unlink();
    events.on_completion(work, status);
    work.label.reset();
    work.skipped = 0;
    work.payload = {};
    work.rdma.reset();
    work.registration.reset();
    work.refusal = Status::ok;
    free_.push_front(work);  // its buffer is the likeliest to be cached
    --in_use_;
}

// False when the receiver has had long enough, or the work needs no receive.
bool WorkQueues::may_retry(const Work& work) const {
    const Duration timeout = context_.settings.timeout;
    return (!work.rdma || work.rdma->immediate) && (timeout == 0s || work.waited < timeout);
}

void WorkQueues::retry_later(Work& work) {
    ++context_.stats.efa_not_ready;
    const Duration longest =
        std::max(longest_back_off, first_back_off * static_cast<long>(++retrying_count_));
    const Duration pause = std::clamp(work.waited, first_back_off, longest);
    work.waited += pause;
    work.retry_at = Clock::now() + pause;
    retry_at_ = std::min(retry_at_, work.retry_at);
    retrying_.push_back(work);
}

void WorkQueues::stage_due_retries() {
    const Time now = Clock::now();
    if (now < retry_at_) return;
    retry_at_ = never;
    // The more there are to look at, the less often.
    const Time soonest = now + 1us * static_cast<long>(retrying_count_);
    for (Work& work : retrying_) {
        if (work.retry_at > now) {
            retry_at_ = std::min(retry_at_, std::max(work.retry_at, soonest));
            continue;
        }
        --retrying_count_;
        staged_.push_back(work);
    }
}

Time WorkQueues::arm() {
    Time deadline = check_at();
    if (has_interrupts_) {
        ibv_req_notify_cq(ibv_cq_ex_to_cq(completions_.get()), 0);
    } else if (queue_pair_) {
        const Time now = Clock::now();
        deadline = now + std::clamp((now - read_at_) / 8, shortest_nap, longest_nap);
    }
    return retrying_.empty() ? deadline : std::min(deadline, retry_at_);
}

void WorkQueues::attend(WorkEvents& events) {
    const bool present = read_interrupts();
    if (!queue_pair_ || (present && !has_stopped())) return;
    log::tell_user(
        "srd: an EFA device has stopped answering, and its endpoints' operations fail; see the kernel's log");
    abandon_work(events);
}

// False if the device has been removed.
bool WorkQueues::read_interrupts() {
    // Destroying the queue waits for every event that was read to be acknowledged.
    ibv_cq* queue = nullptr;
    void* context = nullptr;
    for (errno = 0; uncancelled(Verbs::get().get_cq_event, channel_.get(), &queue, &context) == 0; errno = 0)
        Verbs::get().ack_cq_events(queue, 1);
    if (errno == EAGAIN || errno == EINTR) return true;
    // The channel would be ready for ever, and nobody who watches it could sleep.
    if (const Descriptor silent(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); silent)
        ::dup3(silent.get(), channel_->fd, O_CLOEXEC);
    return false;
}

bool WorkQueues::has_stopped() {
    const Time now = Clock::now();
    if (idle())
        checked_at_ = never;
    else if (checked_at_ == never)
        checked_at_ = now;
    if (now < check_at()) return false;
    checked_at_ = now;
    return Verbs::get().has_stopped(*queue_pair_);
}

Time WorkQueues::check_at() const {
    if (idle() || !queue_pair_) return never;
    return (checked_at_ == never ? Clock::now() : std::max(read_at_, checked_at_)) + silence_before_check;
}

void WorkQueues::abandon_work(WorkEvents& events) {
    // What it did complete still counts, and so does what it acknowledged to peers.
    for (const Horizon all = horizon(); poll(events) && !has_handled(all);) continue;
    broken_ = true;
    queue_pair_.reset();
    for (List<Work>* unposted : {&staged_, &retrying_}) {
        while (unposted->pop_front()) continue;
    }
    for (Work& work : works_) {
        if (work.Hook<>::linked()) continue;
        work.refusal = Status::flushed;
        refused_.push_back(work);
    }
}

}  // namespace srd::efa
