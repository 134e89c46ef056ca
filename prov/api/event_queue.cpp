#include "api/event_queue.hpp"

#include "api/completion_queue.hpp"

namespace srd::api {
namespace {

ssize_t read_by(fid_eq* queue, std::uint32_t* kind, void* entry, std::size_t size, std::uint64_t flags,
                Time deadline) {
    const MutableBytes buffer(static_cast<std::byte*>(entry), entry ? size : 0);
    return EventQueue::from(queue).read(required(kind, "event"), buffer, flags, deadline);
}

ssize_t read_event(fid_eq* queue, std::uint32_t* kind, void* entry, std::size_t size, std::uint64_t flags) {
    return read_by(queue, kind, entry, size, flags, Time{});
}

ssize_t wait_for_event(fid_eq* queue, std::uint32_t* kind, void* entry, std::size_t size, int timeout_ms,
                       std::uint64_t flags) {
    EventQueue::from(queue).wait_object().require_blocking();
    return read_by(queue, kind, entry, size, flags, deadline_after(timeout_ms));
}

ssize_t write_event(fid_eq* queue, std::uint32_t kind, const void* entry, std::size_t size,
                    std::uint64_t flags) {
    allow_only(flags, 0);
    const auto* const bytes = &required(static_cast<const std::byte*>(entry), "the entry");
    EventQueue::Events events;
    events.push_back({.kind = kind, .data = {bytes, bytes + size}});
    EventQueue::from(queue).add(std::move(events));
    return static_cast<ssize_t>(size);
}

ssize_t read_error_event(fid_eq* queue, fi_eq_err_entry* entry, std::uint64_t flags) {
    return EventQueue::from(queue).read_error(required(entry, "the entry"), flags);
}

const char* explain_event(fid_eq*, int number, const void*, char* buffer, std::size_t size) {
    return explain_status(number, "", buffer, size);
}

// A connection's data is cut to the room that there is.
std::size_t copy_event(EventQueue::Event& event, MutableBytes entry, bool peek) {
    const std::size_t least = event.subject ? sizeof(fi_eq_cm_entry) : event.data.size();
    if (entry.size() < least) refuse(FI_ETOOSMALL, "the event needs a buffer of ", least, " bytes");
    const std::size_t room = entry.size();
    if (event.subject) {
        const std::array<void*, 2> head{event.subject, peek ? event.info.get() : event.info.release()};
        static_assert(sizeof head == sizeof(fi_eq_cm_entry));
        put_bytes(entry, std::as_bytes(std::span(head)));
    }
    put_bytes(entry, Bytes(event.data).first(std::min(event.data.size(), entry.size())));
    return room - entry.size();
}

constinit fi_ops_eq event_queue_ops{
    .size = sizeof(fi_ops_eq),
    .read = guarded<read_event>,
    .readerr = guarded<read_error_event>,
    .write = guarded<write_event>,
    .sread = guarded_blocking<wait_for_event>,
    .strerror = guarded<explain_event>,
};

}  // namespace

EventQueue::EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context)
    : Object(context),
      fabric_(fabric),
      wait_object_(attributes.wait_obj),
      waiter_(wait_object_.has_descriptor()),
      membership_(attributes.wait_obj, attributes.wait_set, fid, waiter_.descriptor()) {
    allow_only(attributes.flags, FI_WRITE | FI_AFFINITY);
    ops = &event_queue_ops;
}

void EventQueue::add(Events events) noexcept {
    const std::lock_guard lock(mutex_);
    Events& queue = events.front().error ? errors_ : events_;
    queue.splice(queue.end(), events);
    waiter_.notify();
}

EventQueue::Events EventQueue::forget(const ::fid& subject) {
    const std::lock_guard lock(mutex_);
    Events unread;
    for (Events* queue : {&events_, &errors_}) {
        for (auto next = queue->begin(); next != queue->end();) {
            if (const auto event = next++; event->subject == &subject)
                unread.splice(unread.end(), *queue, event);
        }
    }
    return unread;
}

ssize_t EventQueue::read(std::uint32_t& kind, MutableBytes entry, std::uint64_t flags, Time deadline) {
    allow_only(flags, FI_PEEK);
    std::unique_lock lock(mutex_);
    while (events_.empty() && errors_.empty()) {
        if (Clock::now() >= deadline) return -FI_EAGAIN;
        const rdm::Waiter::Generation generation = waiter_.prepare_to_sleep();
        lock.unlock();
        if (waiter_.sleep(generation, deadline) == rdm::Waiter::Woken::by_signal) deadline = Time{};
        lock.lock();
    }
    if (!errors_.empty()) return -FI_EAVAIL;
    const std::size_t size = copy_event(events_.front(), entry, flags & FI_PEEK);
    kind = events_.front().kind;
    if (!(flags & FI_PEEK)) events_.pop_front();
    return static_cast<ssize_t>(size);
}

ssize_t EventQueue::read_error(fi_eq_err_entry& entry, std::uint64_t flags) {
    allow_only(flags, FI_PEEK);
    const std::lock_guard lock(mutex_);
    if (errors_.empty()) return -FI_EAGAIN;
    const Event& event = errors_.front();
    error_data_ = event.data;
    entry.fid = event.subject;
    entry.context = event.subject->context;
    entry.data = 0;
    entry.err = event.error;
    entry.prov_errno = static_cast<int>(event.status);
    const bool has_size = fabric_->api_version >= FI_VERSION(1, 5);
    if (has_size && entry.err_data && entry.err_data_size > 0) {
        entry.err_data_size = std::min(entry.err_data_size, error_data_.size());
        copy_bytes(static_cast<std::byte*>(entry.err_data), error_data_.data(), entry.err_data_size);
    } else {
        entry.err_data = error_data_.empty() ? nullptr : error_data_.data();
        if (has_size) entry.err_data_size = error_data_.size();
    }
    if (!(flags & FI_PEEK)) errors_.pop_front();
    return sizeof entry;
}

bool EventQueue::try_wait() {
    wait_object_.require_descriptor();
    const std::lock_guard lock(mutex_);
    if (!events_.empty() || !errors_.empty()) return false;
    waiter_.rearm_descriptor();
    return true;
}

}  // namespace srd::api
