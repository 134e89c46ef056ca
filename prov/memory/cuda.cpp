// The few calls of CUDA's driver API that we need, declared here so that the build needs no CUDA.
#include "memory/cuda.hpp"

#include "base/cancellation.hpp"
#include "base/log.hpp"
#include "base/shared_library.hpp"

namespace srd {
namespace {

using CuResult = int;  // 0 is success
using Handle = void*;

constexpr unsigned stream_non_blocking = 1;
constexpr unsigned host_register_portable = 1;
constexpr int attribute_host_pointer = 4, attribute_sync_memops = 6, attribute_is_managed = 8;
constexpr int range_handle_dma_buffer = 1;
constexpr std::uint64_t mapping_by_pcie = 1;

struct Driver {
    Driver() {
        if (const CuResult error = init(0))
            refuse(FI_ENOSYS, "cuInit failed with error ", error, "; check that a GPU is visible");
    }

    SharedLibrary library{"libcuda.so.1", FI_ENOSYS, "install CUDA's driver, or set fi_hmem_override_ops"};
    CuResult (*init)(unsigned) = library.find("cuInit");
    CuResult (*get_device)(int*, int) = library.find("cuDeviceGet");
    CuResult (*get_current_device)(int*) = library.find("cuCtxGetDevice");
    CuResult (*retain_context)(Handle*, int) = library.find("cuDevicePrimaryCtxRetain");
    CuResult (*release_context)(int) = library.find("cuDevicePrimaryCtxRelease_v2");
    CuResult (*push_context)(Handle) = library.find("cuCtxPushCurrent_v2");
    CuResult (*pop_context)(Handle*) = library.find("cuCtxPopCurrent_v2");
    CuResult (*create_stream)(Handle*, unsigned) = library.find("cuStreamCreate");
    CuResult (*destroy_stream)(Handle) = library.find("cuStreamDestroy_v2");
    CuResult (*synchronize)(Handle) = library.find("cuStreamSynchronize");
    CuResult (*allocate)(std::byte**, std::size_t) = library.find("cuMemAlloc_v2");
    CuResult (*free)(std::byte*) = library.find("cuMemFree_v2");
    CuResult (*copy)(void*, const void*, std::size_t, Handle) = library.find("cuMemcpyAsync");
    CuResult (*pin)(void*, std::size_t, unsigned) = library.find("cuMemHostRegister_v2");
    CuResult (*unpin)(void*) = library.find("cuMemHostUnregister");
    CuResult (*get_attribute)(void*, int, const void*) = library.find_if_there("cuPointerGetAttribute");
    CuResult (*set_attribute)(const void*, int, const void*) = library.find_if_there("cuPointerSetAttribute");
    CuResult (*export_range)(void*, std::uintptr_t, std::size_t, int,
                             std::uint64_t) = library.find_if_there("cuMemGetHandleForAddressRange");
};

class Cuda final : public Accelerator {
public:
    Cuda(const Driver& driver, int ordinal) : driver_(driver) {
        if (driver.get_device(&device_, ordinal) != 0 || driver.retain_context(&context_, device_) != 0)
            refuse(FI_ENOSYS, "there is no CUDA device ", ordinal,
                   "; check fi_mr_attr.device and CUDA_VISIBLE_DEVICES");
        // The default stream would wait for the program's kernels, which may be waiting for this very data.
        if (const CuResult error =
                in_context([&] { return driver.create_stream(&stream_, stream_non_blocking); })) {
            driver.release_context(device_);
            refuse(FI_ENOMEM, "creating a CUDA stream failed with error ", error);
        }
    }

    ~Cuda() override {
        in_context([&] {
            for (void* host : pinned_) driver_.unpin(host);
            return driver_.destroy_stream(stream_);
        });
        driver_.release_context(device_);
    }

    bool copy_out(MutableBytes to, const std::byte* from) override {
        return copy(to.data(), from, to.size());
    }
    bool copy_in(std::byte* to, Bytes from) override { return copy(to, from.data(), from.size()); }

    std::shared_ptr<std::byte> allocate(std::size_t size) override {
        std::byte* memory = nullptr;
        if (in_context([&] { return driver_.allocate(&memory, size); }) != 0) return nullptr;
        return {memory, [this](std::byte* start) { in_context([&] { return driver_.free(start); }); }};
    }

    // As pinned memory is. On some hosts the CPU faults on managed memory while a kernel runs.
    bool is_host_memory(const std::byte* address) override {
        const void* on_host = nullptr;
        const auto ask = [&] { return driver_.get_attribute(&on_host, attribute_host_pointer, address); };
        unsigned managed = 0;
        const auto ask_managed = [&] {
            return driver_.get_attribute(&managed, attribute_is_managed, address);
        };
        return driver_.get_attribute && in_context(ask) == 0 && on_host == address &&
               (in_context(ask_managed) != 0 || !managed);
    }

    Descriptor export_dma_buffer(Bytes memory) override {
        if (!driver_.export_range) return {};
        const std::size_t page = page_size();
        const auto start = reinterpret_cast<std::uintptr_t>(memory.data());
        const std::size_t size = round_up(start % page + memory.size(), page);
        int fd = -1;
        const auto export_with = [&](std::uint64_t flags) {
            return in_context([&] {
                       return driver_.export_range(&fd, start - start % page, size, range_handle_dma_buffer,
                                                   flags);
                   }) == 0;
        };
        // Where a GPU has another way to the CPU, its usual mapping would take the NIC round by that.
        return Descriptor(export_with(mapping_by_pcie) || export_with(0) ? fd : -1);
    }

    // Managed memory moves, and would leave the network device with stale pages.
    bool is_peer_memory(const std::byte* address) override {
        unsigned managed = 0;
        const auto ask = [&] { return driver_.get_attribute(&managed, attribute_is_managed, address); };
        return driver_.get_attribute && in_context(ask) == 0 && !managed;
    }

    // Otherwise cuMemcpy may return before the bytes are there. Memory from cuMemCreate has no such
    // attribute.
    void share_with_device(Bytes memory) override {
        const unsigned on = 1;
        const auto set = [&] { return driver_.set_attribute(&on, attribute_sync_memops, memory.data()); };
        if (!driver_.set_attribute || in_context(set) != 0)
            log::info("CUDA's copies into a region are not synchronous; wait for them before it is sent");
    }

private:
    // Any thread may call us, the progress thread included.
    template <class Call>
    CuResult in_context(Call call) const {
        const Uncancellable uncancellable;
        if (const CuResult error = driver_.push_context(context_)) return error;
        const CuResult result = call();
        Handle popped = nullptr;
        driver_.pop_context(&popped);
        return result;
    }

    bool copy(void* to, const void* from, std::size_t size) const {
        const CuResult error = in_context([&] {
            const CuResult started = driver_.copy(to, from, size, stream_);
            return started != 0 ? started : driver_.synchronize(stream_);
        });
        if (error != 0) log::warn("a CUDA copy of ", size, " bytes failed with error ", error);
        return error == 0;
    }

    void pin(MutableBytes host) override {
        pinned_.push_back(host.data());
        if (in_context([&] { return driver_.pin(host.data(), host.size(), host_register_portable); }) != 0)
            pinned_.pop_back();
    }

    const Driver& driver_;
    int device_ = 0;
    Handle context_ = nullptr;
    Handle stream_ = nullptr;
    std::vector<void*> pinned_;
};

const Driver& cuda_driver() {
    static const Driver driver;
    return driver;
}

}  // namespace

std::unique_ptr<Accelerator> open_cuda(int device) { return std::make_unique<Cuda>(cuda_driver(), device); }

int current_cuda_device() {
    int device = 0;
    return cuda_driver().get_current_device(&device) == 0 ? device : 0;
}

}  // namespace srd
