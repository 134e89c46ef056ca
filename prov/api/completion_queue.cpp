#include "api/completion_queue.hpp"

#include "api/compat.hpp"

namespace srd::api {
namespace {

template <class Entry>
ssize_t read(fid_cq* queue, void* entries, std::size_t count) {
    return QueueHandle::from(queue).read<Entry>(entries, count, nullptr);
}

template <class Entry>
ssize_t read_from(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* sources) {
    return QueueHandle::from(queue).read<Entry>(entries, count, sources);
}

ssize_t read_error(fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t flags) {
    allow_only(flags, 0);
    return QueueHandle::from(queue).read_error(required(entry, "the entry"));
}

template <class Entry>
ssize_t wait_and_read_from(fid_cq* queue, void* entries, std::size_t count, fi_addr_t* sources,
                           const void* condition, int timeout_ms) {
    return QueueHandle::from(queue).wait_and_read<Entry>(entries, count, sources, condition, timeout_ms);
}

template <class Entry>
ssize_t wait_and_read(fid_cq* queue, void* entries, std::size_t count, const void* condition,
                      int timeout_ms) {
    return wait_and_read_from<Entry>(queue, entries, count, nullptr, condition, timeout_ms);
}

int signal(fid_cq* queue) {
    QueueHandle::from(queue).signal();
    return 0;
}

// With a device status, err_data is the peer as text.
const char* explain(fid_cq*, int number, const void* error_data, char* buffer, std::size_t size) {
    return explain_status(number, number != 0 && error_data ? static_cast<const char*>(error_data) : "",
                          buffer, size);
}

template <class Entry>
constinit fi_ops_cq queue_ops{
    .size = sizeof(fi_ops_cq),
    .read = guarded_flat<read<Entry>>,
    .readfrom = guarded_flat<read_from<Entry>>,
    .readerr = guarded<read_error>,
    .sread = guarded_blocking<wait_and_read<Entry>>,
    .sreadfrom = guarded_blocking<wait_and_read_from<Entry>>,
    .signal = guarded<signal>,
    .strerror = guarded<explain>,
};

fi_ops_cq& queue_ops_for(fi_cq_format format) {
    switch (format) {
    case FI_CQ_FORMAT_UNSPEC:
    case FI_CQ_FORMAT_CONTEXT: return queue_ops<fi_cq_entry>;
    case FI_CQ_FORMAT_MSG: return queue_ops<fi_cq_msg_entry>;
    case FI_CQ_FORMAT_DATA: return queue_ops<fi_cq_data_entry>;
    case FI_CQ_FORMAT_TAGGED: return queue_ops<fi_cq_tagged_entry>;
    default: refuse(FI_EINVAL, "there is no CQ format ", format);
    }
}

}  // namespace

const char* explain_status(int number, const char* peer, char* buffer, std::size_t size) {
    const bool in_range = number >= 0 && number <= UINT16_MAX;
    const StatusInfo& status = describe(Status(in_range ? number : UINT16_MAX));
    thread_local std::array<char, 1024> own_buffer;
    const std::span<char> text = buffer && size > 0 ? std::span(buffer, size) : own_buffer;
    std::snprintf(text.data(), text.size(), "%s (status %d, %s%s%.*s); %s", status.cause, number, status.name,
                  *peer ? ", peer " : "", int{limits::error_data_size}, peer, status.remedy);
    return text.data();
}

QueueHandle::QueueHandle(Domain& domain, fi_cq_attr& attributes, void* context)
    : DomainObject(domain, context),
      has_threshold_(attributes.wait_cond == FI_CQ_COND_THRESHOLD),
      wait_object_(attributes.wait_obj),
      waiter_(wait_object_.has_descriptor()),
      poll_set_(domain.workers()),
      membership_(attributes.wait_obj, attributes.wait_set, fid, waiter_.descriptor()) {
    allow_only(attributes.flags, FI_AFFINITY);
    ops = &queue_ops_for(attributes.format);
    core_.expect(attributes.size);
    if (attributes.format == FI_CQ_FORMAT_UNSPEC) attributes.format = FI_CQ_FORMAT_CONTEXT;
}

template <class Entry>
ssize_t QueueHandle::read(void* entries, std::size_t count, fi_addr_t* sources) {
    const auto worker = poll_set_.lock();
    // What has completed is not kept waiting for a poll, but a stream of it must not keep all polls away.
    if (core_.empty() || count == 0 || (core_.size() < count && ++short_reads_ % 8 == 0))
        poll_set_.progress(*worker);
    return take<Entry>(entries, count, sources);
}

template <class Entry>
ssize_t QueueHandle::take(void* entries, std::size_t count, fi_addr_t* sources) {
    if (core_.empty()) return -FI_EAGAIN;
    if (core_.has_failures() && core_.front().failed()) return -FI_EAVAIL;
    if (count > 0) required(static_cast<char*>(entries), "the buffer for entries");
    return core_.take(static_cast<Entry*>(entries), count, sources);
}

template <class Entry>
ssize_t QueueHandle::wait_and_read(void* entries, std::size_t count, fi_addr_t* sources,
                                   const void* condition, int timeout_ms) {
    wait_object_.require_blocking();
    // fi_cq(3) has the threshold in the pointer's place.
    const std::size_t threshold =
        has_threshold_ ? std::min(reinterpret_cast<std::size_t>(condition), count) : 0;
    const std::uint64_t signals_before = [&] {
        const auto worker = poll_set_.lock();
        return signals_ - signal_pending_;
    }();
    ssize_t result = -FI_EAGAIN;
    const auto finish = [&] {
        result = take<Entry>(entries, count, sources);
        if (result == -FI_EAGAIN) signal_pending_ = false;
        return true;
    };
    const auto prepare = [this] { return waiter_.prepare_to_sleep(); };
    const bool finished = poll_set_.wait(waiter_, prepare, deadline_after(timeout_ms), [&] {
        const bool enough = core_.size() >= std::max<std::size_t>(threshold, 1) || core_.has_failures();
        return (enough || signals_ != signals_before) && finish();
    });
    if (!finished) {
        const auto worker = poll_set_.lock();
        finish();
    }
    return result;
}

// It ends every blocking read that is under way, or else the next that finds nothing.
void QueueHandle::signal() {
    wait_object_.require_blocking();
    const auto worker = poll_set_.lock();
    ++signals_;
    signal_pending_ = true;
    waiter_.notify();
}

bool QueueHandle::try_wait() {
    wait_object_.require_descriptor();
    const auto worker = poll_set_.lock();
    poll_set_.progress(*worker);
    if (!core_.empty() || core_.has_failures() || std::exchange(signal_pending_, false)) return false;
    waiter_.rearm_descriptor();
    poll_set_.hand_over(*worker);
    return true;
}

ssize_t QueueHandle::read_error(fi_cq_err_entry& entry) {
    const auto worker = poll_set_.lock();
    const auto oldest = core_.pop_failure();
    if (!oldest) return -FI_EAGAIN;
    const auto& [completion, failure] = *oldest;
    std::memcpy(&entry, &completion.entry, sizeof completion.entry);
    entry.olen = failure.overflow;
    entry.err = failure.error;
    entry.prov_errno = static_cast<int>(failure.status);
    compat::cq_error_src_addr.set(&entry, domain().api_version(), completion.source);

    const Bytes data = describe_peer(failure);
    const bool has_size = domain().api_version() >= FI_VERSION(1, 5);
    if (has_size && entry.err_data && entry.err_data_size > 0) {
        auto* const buffer = static_cast<std::byte*>(entry.err_data);
        entry.err_data_size = std::min(entry.err_data_size, data.size());
        copy_bytes(buffer, data.data(), entry.err_data_size);
        if (failure.status != Status::ok)
            buffer[entry.err_data_size - 1] = std::byte{0};  // text, even if cut short
    } else {
        entry.err_data = data.empty() ? nullptr : error_data_.data();
        if (has_size) entry.err_data_size = data.size();
    }
    return 1;
}

// Fills error_data_, which lasts until the next error is read.
Bytes QueueHandle::describe_peer(const rdm::Failure& failure) {
    static_assert(sizeof(PeerText) <= limits::error_data_size);
    const Name peer(failure.peer, failure.alternates);
    std::size_t size = 0;
    if (failure.error == FI_EADDRNOTAVAIL && peer.complete()) {  // EFA may not know who wrote
        size = error_data_.size();
        domain().address_format().copy_out(peer, error_data_.data(), size);
    } else if (failure.status != Status::ok) {
        size = 1 + std::snprintf(error_data_.data(), error_data_.size(), "%s",
                                 text_of(peer, failure.troubles).data());
    }
    return std::as_bytes(std::span(error_data_).first(size));
}

}  // namespace srd::api
