#include "memory/cuda.hpp"

#include "base/log.hpp"
#include "memory/cuda_ipc.hpp"

namespace srd {
namespace cuda {
namespace {

class Gpu final : public Accelerator {
public:
    explicit Gpu(int ordinal) : context_(ordinal) { const Context::Stream first(context_); }
    ~Gpu() override {
        for (void* host : pinned_) context_.call(&Driver::unpin, host);
    }

    bool copy_out(MutableBytes to, const std::byte* from) override {
        return copy(to.data(), from, to.size());
    }
    bool copy_in(std::byte* to, Bytes from) override { return copy(to, from.data(), from.size()); }
    Ipc* ipc() override { return &ipc_; }

    std::shared_ptr<std::byte> allocate(std::size_t size) override {
        std::byte* memory = nullptr;
        if (context_.call(&Driver::allocate, &memory, size) != 0) return nullptr;
        return {memory, [this](std::byte* start) { context_.call(&Driver::deallocate, start); }};
    }

    // As pinned memory is. On some hosts the CPU faults on managed memory while a kernel runs.
    bool is_host_memory(const std::byte* address) override {
        return attribute<const void*>(attribute_host_pointer, address) == address &&
               attribute<unsigned>(attribute_is_managed, address).value_or(0) == 0;
    }

    Descriptor export_dma_buffer(Bytes memory) override {
        const std::size_t page = page_size();
        const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
        const std::size_t size = round_up(start % page + memory.size(), page);
        int fd = -1;
        const auto export_with = [&](std::uint64_t flags) {
            return context_.call(&Driver::export_range, &fd, start - start % page, size,
                                 range_handle_dma_buffer, flags) == 0;
        };
        // Where a GPU has another way to the CPU, its usual mapping would take the NIC round by that.
        return Descriptor(export_with(mapping_by_pcie) || export_with(0) ? fd : -1);
    }

    // Managed memory moves, and would leave the network device with stale pages.
    bool is_peer_memory(const std::byte* address) override {
        return attribute<unsigned>(attribute_is_managed, address) == 0U;
    }

    // Otherwise cuMemcpy may return before the bytes are there. Memory from cuMemCreate has no such
    // attribute.
    void share_with_device(Bytes memory) override {
        const unsigned on = 1;
        if (context_.call(&Driver::set_attribute, &on, attribute_sync_memops, memory.data()) != 0)
            log::info("CUDA's copies into a region are not synchronous; wait for them before it is sent");
    }

private:
    template <class Value>
    std::optional<Value> attribute(int which, const std::byte* address) const {
        Value value{};
        if (context_.call(&Driver::get_attribute, static_cast<void*>(&value), which, address) != 0)
            return std::nullopt;
        return value;
    }

    bool copy(void* to, const void* from, std::size_t size) try {
        const Context::Stream stream(context_);
        Result error = context_.call(&Driver::copy, to, from, size, stream.get());
        if (error == 0) error = context_.call(&Driver::synchronize, stream.get());
        if (error != 0) log::warn("a CUDA copy of ", size, " bytes failed with error ", error);
        return error == 0;
    } catch (const std::exception& error) {
        log::warn(error.what());
        return false;
    }

    void pin(MutableBytes host) override {
        std::list<void*> entry{host.data()};
        if (context_.call(&Driver::pin, host.data(), host.size(), host_register_portable) != 0) return;
        const std::lock_guard lock(pinned_mutex_);
        pinned_.splice(pinned_.end(), entry);
    }

    Context context_;
    CudaIpc ipc_{context_};
    std::mutex pinned_mutex_;
    std::list<void*> pinned_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Accelerator> open_cuda(int device) { return std::make_unique<cuda::Gpu>(device); }

int current_cuda_device() {
    const Uncancellable uncancellable;
    int device = 0;
    return cuda::Driver::get().current_device(&device) == 0 ? device : 0;
}

}  // namespace srd
