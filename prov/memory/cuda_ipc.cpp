#include "memory/cuda_ipc.hpp"

#include <atomic>
#include <utility>

#include "base/log.hpp"

namespace srd::cuda {
namespace {

// Empty if CUDA knows of none there.
Bytes allocation_at(const Context& context, const std::byte* address) {
    const std::byte* base = nullptr;
    std::size_t size = 0;
    return context.call(&Driver::get_range, &base, &size, address) == 0 ? Bytes(base, size) : Bytes();
}

class OpenHandle {
public:
    explicit OpenHandle(const Context& context) : context_(context) {}
    OpenHandle(const OpenHandle&) = delete;
    ~OpenHandle() {
        if (start_) context_.call(&Driver::close_handle, start_);
    }

    void open(const Ipc::Handle& handle) {
        const std::byte* start = nullptr;
        if (const Result error =
                context_.call(&Driver::open_handle, &start, IpcHandle{handle.opaque}, lazy_peer_access)) {
            log::info("a peer's CUDA memory is staged, since opening its handle failed with error ", error);
        } else {
            start_ = start;
            // The driver's word for the size counts, and not only the peer's.
            if (const Bytes mapped = allocation_at(context_, start); !mapped.empty())
                size_ = std::min<std::size_t>(handle.size, mapped.data() + mapped.size() - start);
        }
        known_.store(true, std::memory_order_release);
    }
    std::optional<Bytes> memory() const {
        if (!known_.load(std::memory_order_acquire)) return std::nullopt;
        return Bytes(start_, size_);
    }

private:
    const Context& context_;
    const std::byte* start_ = nullptr;
    std::size_t size_ = 0;
    std::atomic<bool> known_ = false;
};

// It leaves the handle's last pointer to a background thread, which then closes it.
class CudaImport final : public Ipc::Import {
public:
    CudaImport(const Context& context, Background& background, const Ipc::Handle& handle)
        : background_(background), handle_(std::make_shared<OpenHandle>(context)) {
        background.run([own = handle_, handle]() mutable { std::exchange(own, nullptr)->open(handle); });
    }
    ~CudaImport() override {
        try {
            background_.run([own = std::move(handle_)]() mutable { own = nullptr; });
        } catch (const std::exception&) {  // it has been closed here instead
        }
    }

    std::optional<Bytes> memory() const override { return handle_->memory(); }

private:
    Background& background_;
    std::shared_ptr<OpenHandle> handle_;
};

class CudaCopy final : public Ipc::Copy {
public:
    CudaCopy(Context& context, std::byte* to, Bytes from) : context_(context), stream_(context) {
        if (const Result error =
                context.call(&Driver::copy_within_device, to, from.data(), from.size(), stream_.get()))
            refuse(FI_EIO, "a CUDA copy of ", from.size(), " bytes failed with error ", error);
    }
    ~CudaCopy() override {
        if (result_ == not_ready) context_.call(&Driver::synchronize, stream_.get());
    }

    std::optional<bool> succeeded() override {
        if (result_ == not_ready) result_ = context_.call(&Driver::query, stream_.get());
        return result_ == not_ready ? std::nullopt : std::optional(result_ == 0);
    }

private:
    const Context& context_;
    Context::Stream stream_;
    Result result_ = not_ready;
};

}  // namespace

// Managed memory, and that of cuMemCreate or of a pool, has no such handle.
std::optional<Ipc::Handle> CudaIpc::export_allocation(Bytes memory) {
    const Bytes whole = allocation_at(context_, memory.data());
    std::uint64_t id = 0;
    IpcHandle handle{};
    if (whole.empty() || !fits_within(memory.data() - whole.data(), memory.size(), whole.size()) ||
        context_.call(&Driver::get_attribute, &id, attribute_buffer_id, whole.data()) != 0 ||
        context_.call(&Driver::get_handle, &handle, whole.data()) != 0)
        return std::nullopt;
    return Handle{id, reinterpret_cast<std::uintptr_t>(whole.data()), whole.size(), handle.opaque};
}

std::unique_ptr<Ipc::Import> CudaIpc::import(const Handle& handle) {
    return std::make_unique<CudaImport>(context_, background_, handle);
}

std::unique_ptr<Ipc::Copy> CudaIpc::start_copy(std::byte* to, Bytes from) {
    return std::make_unique<CudaCopy>(context_, to, from);
}

}  // namespace srd::cuda
