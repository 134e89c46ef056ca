#include "memory/unmap_monitor.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "base/signals.hpp"

namespace srd {
namespace {

// The kernel's side. No page is ever write-protected: that mode is just the one that traps no faults.
class Userfaultfd {
public:
    Userfaultfd() {
        // Earlier kernels keep a flag for changes under way, not a count, and so can hide one of two.
        utsname system{};
        if (::uname(&system) != 0 || ::strverscmp(system.release, "5.15") < 0)
            refuse(FI_ENOSYS, "userfaultfd needs Linux 5.15 or later");
        const long fd = ::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
        fd_ = Descriptor(static_cast<int>(checked(fd, "userfaultfd")));
        uffdio_api api{.api = UFFD_API,
                       .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP |
                                   UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_PAGEFAULT_FLAG_WP};
        checked(::ioctl(fd_.get(), UFFDIO_API, &api), "userfaultfd's write-protect mode");
    }

    bool add(AddressRange pages) const {
        const uffdio_register request{.range = to_kernel(pages), .mode = UFFDIO_REGISTER_MODE_WP};
        return error_of(UFFDIO_REGISTER, request) == 0;
    }

    // By now the pages may be another userfaultfd's, which some kernels would let us take from it.
    void remove(AddressRange pages) const {
        if (add(pages)) error_of(UFFDIO_UNREGISTER, to_kernel(pages));
    }

    // Shared memory can be added too, but ftruncate() or another process takes its pages with no event.
    // UFFDIO_CONTINUE, which at most maps what a file already holds, is invalid only where there is no file.
    bool is_private_anonymous(AddressRange pages) const {
        const int error = error_of(UFFDIO_CONTINUE, uffdio_continue{.range = to_kernel(pages)});
        const bool several_mappings = error == ENOENT && pages.size() > page_size();
        if (!several_mappings) return error == EINVAL;
        const std::uintptr_t middle = pages.begin + round_up(pages.size() / 2, page_size());
        return is_private_anonymous({pages.begin, middle}) && is_private_anonymous({middle, pages.end});
    }

    // An address can be reused before its event is even queued, so poll() would not do. But from the start of
    // a change until its event is read, the kernel answers EAGAIN before it looks at a request.
    bool is_quiet() const { return error_of(UFFDIO_WRITEPROTECT, uffdio_writeprotect{}) == EINVAL; }

    // False if the program has closed our descriptor.
    bool await_event() const {
        pollfd request{fd_.get(), POLLIN, 0};
        uncancelled(::poll, &request, 1, -1);
        return (request.revents & POLLNVAL) == 0;
    }

    // Lets the thread that made the change go on.
    std::optional<AddressRange> read_event() const {
        uffd_msg event{};
        if (uncancelled(::read, fd_.get(), &event, sizeof event) != sizeof event) return std::nullopt;
        if (event.event == UFFD_EVENT_REMAP)
            return AddressRange{event.arg.remap.from, event.arg.remap.from + event.arg.remap.len};
        return AddressRange{event.arg.remove.start, event.arg.remove.end};
    }

private:
    static uffdio_range to_kernel(AddressRange pages) { return {pages.begin, pages.size()}; }

    int error_of(unsigned long command, auto request) const {
        return ::ioctl(fd_.get(), command, &request) == 0 ? 0 : errno;
    }

    Descriptor fd_;
};

// The latest changes. The one writer never waits for its readers.
class ChangeLog {
public:
    void append(AddressRange change) {
        Slot& slot = slots_[count_ % slots_.size()];
        slot.begin = change.begin;
        slot.end = change.end;
        ++count_;
    }

    std::optional<AddressRange> next(UnmapMonitor::Cursor& cursor) const {
        if (cursor == count_) return std::nullopt;
        const Slot& slot = slots_[cursor % slots_.size()];
        const AddressRange change{slot.begin, slot.end};
        const bool overwritten = count_ - cursor >= slots_.size();
        cursor = overwritten ? count_.load() : cursor + 1;
        return overwritten ? AddressRange{0, UINTPTR_MAX} : change;
    }

private:
    struct Slot {
        std::atomic<std::uintptr_t> begin;
        std::atomic<std::uintptr_t> end;
    };

    std::atomic<UnmapMonitor::Cursor> count_ = 0;
    std::array<Slot, 1024> slots_;
};

// Notices a fork with no handler and no system call.
class ForkDetector {
public:
    ForkDetector() {
        checked(::madvise(page_.as<void>(), page_size(), MADV_WIPEONFORK), "MADV_WIPEONFORK");
        *page_.as<bool>() = true;
    }
    bool in_child() const { return !*page_.as<bool>(); }

private:
    Mapping page_{page_size()};
};

class KernelMonitor final : public UnmapMonitor {
public:
    KernelMonitor() {
        const SignalsBlocked blocked;
        pthread_t reader;
        const int error = pthread_create(&reader, nullptr, run, this);

        if (error != 0) refuse(error, "cannot start a thread to read userfaultfd");
        pthread_setname_np(reader, "srd-unmaps");
        pthread_detach(reader);
    }

    // A child has no reader, and its descriptor still speaks for the parent's memory.
    bool inherited() const { return fork_.in_child(); }

    bool watch(AddressRange pages) override {
        if (inherited()) return false;
        const std::lock_guard lock(mutex_);
        const auto position =
            watches_.insert(std::upper_bound(watches_.begin(), watches_.end(), pages), pages);
        const bool added = kernel_.add(pages);
        if (added && kernel_.is_private_anonymous(pages)) return true;
        watches_.erase(position);
        if (added) remove_unwatched(pages);
        return false;
    }

    void unwatch(AddressRange pages) override {
        if (inherited()) return;
        const std::lock_guard lock(mutex_);
        watches_.erase(std::lower_bound(watches_.begin(), watches_.end(), pages));
        remove_unwatched(pages);
    }

    bool catch_up() override {
        if (inherited() || !kernel_.is_quiet()) return false;
        // Every event has been read, but the last may not be in the log yet.
        const std::uint32_t phase = phase_;
        while (phase % 2 == 1 && phase_ == phase) futex(FUTEX_WAIT_PRIVATE, phase);
        return true;
    }

    std::optional<AddressRange> next_change(Cursor& cursor) override { return log_.next(cursor); }

private:
    // A thread that unmaps waits for this one, perhaps inside free(). So it takes no lock and allocates
    // nothing, and it never ends: closing the descriptor would not free the waiters while a child has a copy.
    static void* run(void* monitor) {
        auto& self = *static_cast<KernelMonitor*>(monitor);
        while (self.kernel_.await_event()) {
            ++self.phase_;
            if (const auto change = self.kernel_.read_event()) self.log_.append(*change);
            ++self.phase_;
            self.futex(FUTEX_WAKE_PRIVATE, INT_MAX);
        }
        return nullptr;
    }

    void futex(int operation, std::uint32_t value) {
        ::syscall(SYS_futex, &phase_, operation, value, nullptr);
    }

    // Lets the kernel join again the mappings that watching split.
    void remove_unwatched(AddressRange pages) {
        for (const AddressRange& other : watches_) {
            if (!other.overlaps(pages)) continue;
            if (pages.begin < other.begin) kernel_.remove({pages.begin, other.begin});
            if (pages.end <= other.end) return;
            pages.begin = other.end;
        }
        kernel_.remove(pages);
    }

    Userfaultfd kernel_;
    ForkDetector fork_;
    ChangeLog log_;
    std::atomic<std::uint32_t> phase_ = 0;  // odd while an event is on its way from the kernel to the log
    std::mutex mutex_;
    std::vector<AddressRange> watches_;  // sorted
};

}  // namespace

UnmapMonitor& UnmapMonitor::of_this_process() {
    static std::mutex mutex;
    static KernelMonitor* monitor = nullptr;
    const std::lock_guard lock(mutex);
    if (!monitor || monitor->inherited()) monitor = new KernelMonitor;
    return *monitor;
}

}  // namespace srd
