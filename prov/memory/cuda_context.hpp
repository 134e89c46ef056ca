// One GPU's primary context, and our streams in it.
#pragma once

#include <mutex>
#include <vector>

#include "base/cancellation.hpp"
#include "memory/cuda_driver.hpp"

namespace srd::cuda {

// Any thread may call it, and no lock is held across a call of the driver.
class Context {
public:
    // The loan of a stream that nobody else is using, so that no copy waits for another. It does not wait for
    // the default stream either, whose kernels may be waiting for this very data.
    class Stream {
    public:
        explicit Stream(Context& lender) : lender_(lender), stream_(lender.take_stream()) {}
        Stream(const Stream&) = delete;
        ~Stream() { lender_.put_back(stream_); }

        Object get() const { return stream_; }

    private:
        Context& lender_;
        Object stream_;
    };

    explicit Context(int ordinal) {
        if (driver_.get_device(&device_, ordinal) != 0 || driver_.retain_context(&context_, device_) != 0)
            refuse(FI_ENOSYS, "there is no CUDA device ", ordinal,
                   "; check fi_mr_attr.device and CUDA_VISIBLE_DEVICES");
    }
    Context(const Context&) = delete;
    ~Context() {
        for (Object stream : idle_streams_) call(&Driver::destroy_stream, stream);
        driver_.release_context(device_);
    }

    // Leaves the thread as it was, and a graph that the program is capturing undisturbed.
    template <class Function, class... Arguments>
    Result call(Function Driver::*function, Arguments... arguments) const {
        if (!(driver_.*function)) return not_supported;
        const Uncancellable uncancellable;
        if (const Result error = driver_.push_context(context_)) return error;
        int mode = capture_relaxed;
        const bool relaxed = driver_.swap_capture_mode && driver_.swap_capture_mode(&mode) == 0;
        const Result result = (driver_.*function)(arguments...);
        if (relaxed) driver_.swap_capture_mode(&mode);
        Object popped = nullptr;
        driver_.pop_context(&popped);
        return result;
    }

private:
    Object take_stream() {
        std::unique_lock lock(mutex_);
        Object stream = nullptr;
        if (!idle_streams_.empty()) {
            stream = idle_streams_.back();
            idle_streams_.pop_back();
            return stream;
        }
        idle_streams_.reserve(++streams_);  // so that put_back() cannot fail
        lock.unlock();
        if (const Result error = call(&Driver::create_stream, &stream, stream_non_blocking))
            refuse(FI_ENOMEM, "creating a CUDA stream failed with error ", error);
        return stream;
    }
    void put_back(Object stream) {
        const std::lock_guard lock(mutex_);
        idle_streams_.push_back(stream);
    }

    const Driver& driver_ = Driver::get();
    int device_ = 0;
    Object context_ = nullptr;
    std::mutex mutex_;
    std::vector<Object> idle_streams_;
    std::size_t streams_ = 0;
};

}  // namespace srd::cuda
