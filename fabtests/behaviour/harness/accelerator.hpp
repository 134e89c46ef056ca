// A stand-in accelerator, reached through fi_hmem_override_ops.
//
// Its address for a byte of this process is the byte's own with one high bit set. Nothing can be mapped
// there, so a stray memcpy in the provider crashes, while a test still reads and writes its buffers as usual.
#pragma once

#include <atomic>
#include <list>

#include "harness/node.hpp"

namespace behaviour {

// Both leave null, and an address that is already of that kind, as it is.
void* device_address(const void* address);
void* host_address(const void* address);

Options with_hmem(Options options = {});
void use_override_copies(fid_domain* domain);

// Of the whole process.
struct OverrideCopies {
    std::atomic<uint64_t> calls;
    std::atomic<uint64_t> bytes;
    std::atomic<uint64_t> byte_limit = UINT64_MAX;  // A copy that would take `bytes` past it fails.
};
inline OverrideCopies override_copies;

fi_mr_attr region_attributes(const iovec& memory, fi_hmem_iface iface, uint64_t key);

// With SRD_TEST_ACCELERATOR=1 each node has one of these. It sits in the operation tables, and presents every
// region and every buffer but an inject's to the provider as accelerator memory.
class Disguise {
public:
    explicit Disguise(fid_domain* domain);
    Disguise(const Disguise&) = delete;
    ~Disguise();

    void cover(fid_ep* endpoint);
    void cover(fi_deferred_work& work);

    struct EndpointTables;
    struct DomainTable;
    class Translation;

private:
    Handle<fid_mr> everything_;  // Its descriptor serves for every buffer.
    std::unique_ptr<DomainTable> domain_;
    std::list<EndpointTables> endpoints_;
    std::list<Translation> deferred_;
};

}  // namespace behaviour
