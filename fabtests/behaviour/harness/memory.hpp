// Registered memory of each kind, for the tests that pass descriptors themselves.
#pragma once

#include "harness/accelerator.hpp"

struct CudaSubstituteCounts;

namespace behaviour {

// The second needs a node that uses the override copies. The others come from the substitute CUDA library.
enum class Kind { host, overridden, cuda, managed };

struct HmemPair : Pair {
    explicit HmemPair(Kind kind, const Options& options = {});
};

class Memory {
public:
    Memory(Node& node, Kind kind, const Buffer& contents);
    Memory(const Memory&) = delete;
    ~Memory();

    void* data() const { return range_.iov_base; }
    size_t size() const { return range_.iov_len; }
    Remote at(fi_addr_t peer) const { return {peer, base_, key_}; }

    Buffer contents() const;
    void fill(const Buffer& contents);

    Handle<fid_mr> mr;
    void* desc;

private:
    Kind kind_;
    Buffer backing_;
    iovec range_;
    uint64_t base_;
    uint64_t key_;
};

// Moves all of `source`, which is pair.a's, to `sink`, which is pair.b's. Each side that gets a completion
// has its own memory as the context.
enum class Transfer { send, write, read };
void start(Transfer transfer, Pair& pair, Memory& source, Memory& sink);

CudaSubstituteCounts cuda_counts();
// How many copies the provider has asked that kind of accelerator for, in this process.
uint64_t copies_made(Kind kind);

}  // namespace behaviour
