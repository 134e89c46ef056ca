// Memory that the CPU cannot touch, and the little that the provider needs from its driver.
#pragma once

#include "memory/copy_engine.hpp"

namespace srd {

class Ipc;

// Any thread may call it.
class Accelerator : public CopyEngine {
public:
    bool read(const Slice& from, MutableBytes into) final { return copy_out(into, from.start); }
    bool write(const Slice& to, Bytes from) final { return copy_in(to.start, from); }
    bool calls_driver() const override { return true; }

    // These log why they fail. The spans are host memory.
    [[nodiscard]] virtual bool copy_out(MutableBytes to, const std::byte* from) = 0;
    [[nodiscard]] virtual bool copy_in(std::byte* to, Bytes from) = 0;
    // Null if the processes of a host cannot share its memory.
    virtual Ipc* ipc() { return nullptr; }
    // Of its own memory. Null if it cannot.
    virtual std::shared_ptr<std::byte> allocate(std::size_t /*size*/) { return nullptr; }
    // Whether the CPU reaches this address too.
    virtual bool is_host_memory(const std::byte* /*address*/) { return false; }
    // No descriptor if it cannot. The buffer starts at the page that holds the first byte.
    virtual Descriptor export_dma_buffer(Bytes /*memory*/) { return {}; }
    // Whether a network driver may know this memory by its addresses alone, as peer memory.
    virtual bool is_peer_memory(const std::byte* /*address*/) { return false; }
    // Another device is going to read it, once the program's copies into it have returned.
    virtual void share_with_device(Bytes /*memory*/) {}
};

}  // namespace srd
