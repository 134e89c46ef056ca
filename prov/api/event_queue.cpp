#include "api/event_queue.hpp"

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
    return EventQueue::from(queue).write(
        kind, {&required(static_cast<const std::byte*>(entry), "the entry"), size});
}

ssize_t read_error_event(fid_eq*, fi_eq_err_entry*, std::uint64_t) { return -FI_EAGAIN; }

const char* explain_event(fid_eq*, int number, const void*, char* buffer, std::size_t size) {
    if (!buffer || size == 0) return fi_strerror(number);
    std::snprintf(buffer, size, "%s", fi_strerror(number));
    return buffer;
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
      waiter_(wait_object_.has_descriptor()) {
    allow_only(attributes.flags, FI_WRITE | FI_AFFINITY);
    ops = &event_queue_ops;
}

ssize_t EventQueue::write(std::uint32_t kind, Bytes entry) {
    const std::lock_guard lock(mutex_);
    events_.push_back({kind, {entry.begin(), entry.end()}});
    waiter_.notify();
    return std::ssize(entry);
}

ssize_t EventQueue::read(std::uint32_t& kind, MutableBytes entry, std::uint64_t flags, Time deadline) {
    allow_only(flags, FI_PEEK);
    std::unique_lock lock(mutex_);
    while (events_.empty()) {
        if (Clock::now() >= deadline) return -FI_EAGAIN;
        const rdm::Waiter::Generation generation = waiter_.prepare_to_sleep();
        lock.unlock();
        if (waiter_.sleep(generation, deadline) == rdm::Waiter::Woken::by_signal) deadline = Time{};
        lock.lock();
    }
    const Event& event = events_.front();
    const ssize_t size = std::ssize(event.entry);
    if (std::ssize(entry) < size) refuse(FI_ETOOSMALL, "the event needs a buffer of ", size, " bytes");
    kind = event.kind;
    copy_bytes(entry.data(), event.entry.data(), event.entry.size());
    if (!(flags & FI_PEEK)) events_.pop_front();
    return size;
}

bool EventQueue::try_wait() {
    wait_object_.require_descriptor();
    const std::lock_guard lock(mutex_);
    if (events_.empty()) waiter_.rearm_descriptor();
    return events_.empty();
}

}  // namespace srd::api
