#include "memory/pinnable.hpp"

#include "base/log.hpp"

namespace srd {

Pinnable::Pinnable(MutableBytes memory, Accelerator* accelerator, std::optional<DmaBuffer> buffer)
    : memory_(memory), accelerator_(accelerator), buffer_(buffer) {
    if (accelerator && !buffer) exported_ = accelerator->export_dma_buffer(memory);
    if (exported_) buffer_ = {exported_.get(), reinterpret_cast<std::uintptr_t>(memory.data()) % page_size()};
}

SharedRegistration Pinnable::pin(Registrar& registrar, Rights rights) const {
    if (SharedRegistration made =
            buffer_ ? registrar.register_dma_buffer(memory_, *buffer_, rights) : nullptr)
        return made;
    if (accelerator_ && !accelerator_->is_peer_memory(memory_.data())) return nullptr;
    try {
        return registrar.register_memory(memory_, rights);
    } catch (const Error& error) {
        // The program can do something about a limit, but not about the kind of its memory.
        const bool is_limit = error.code() == FI_ENOMEM || error.code() == EPERM;
        if (is_limit && !accelerator_) throw;
        log::info("a region will be copied, since ", error.what());
        return nullptr;
    }
}

}  // namespace srd
