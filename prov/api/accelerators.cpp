#include "api/accelerators.hpp"

#include "base/cancellation.hpp"
#include "base/log.hpp"
#include "memory/cuda.hpp"

namespace srd::api {
namespace {

class Overridden final : public Accelerator {
public:
    Overridden(const fi_hmem_override_ops& overrides, fi_hmem_iface kind, int device)
        : overrides_(overrides), kind_(kind), device_(device) {}

    bool copy_out(MutableBytes to, const std::byte* from) override {
        const Uncancellable uncancellable;
        const iovec memory{const_cast<std::byte*>(from), to.size()};
        return whole(overrides_.copy_from_hmem_iov(to.data(), to.size(), kind_, device_, &memory, 1, 0),
                     to.size());
    }
    bool copy_in(std::byte* to, Bytes from) override {
        const Uncancellable uncancellable;
        const iovec memory{to, from.size()};
        return whole(overrides_.copy_to_hmem_iov(kind_, device_, &memory, 1, 0, from.data(), from.size()),
                     from.size());
    }
    bool calls_driver() const override { return false; }

private:
    static bool whole(ssize_t result, std::size_t size) {
        const bool complete = result == static_cast<ssize_t>(size);
        if (!complete)
            log::warn("the program's copy of ", size, " bytes of accelerator memory returned ", result);
        return complete;
    }

    const fi_hmem_override_ops& overrides_;
    fi_hmem_iface kind_;
    int device_;
};

}  // namespace

void Accelerators::set_overrides(const fi_hmem_override_ops& overrides) {
    if (overrides.size < sizeof overrides || !overrides.copy_from_hmem_iov || !overrides.copy_to_hmem_iov)
        refuse(FI_EINVAL, "fi_hmem_override_ops needs its size and both copies");
    const std::lock_guard lock(mutex_);
    if (!overridden_ && !open_.empty())
        refuse(FI_EOPBADSTATE, "set fi_hmem_override_ops before registering accelerator memory");
    overrides_ = overrides;
    overridden_ = true;
}

Accelerator& Accelerators::open(fi_hmem_iface kind, int device) {
    const std::lock_guard lock(mutex_);
    if (const auto known = open_.find({kind, device}); known != open_.end()) return *known->second;
    if (!overridden_ && kind != FI_HMEM_CUDA)
        refuse(FI_ENOSYS, "srd has no driver for accelerator interface ", kind, "; set fi_hmem_override_ops");
    std::unique_ptr<Accelerator> opened =
        overridden_ ? std::make_unique<Overridden>(overrides_, kind, device) : open_cuda(device);
    return *(open_[{kind, device}] = std::move(opened));
}

}  // namespace srd::api
