#include "harness/memory.hpp"

#include "cuda.hpp"

namespace behaviour {

namespace {

// The test's own CUDA calls. It leaves no context behind, so the provider has to bring its own.
void with_cuda(const std::function<CUresult()>& call) {
    CUcontext context = nullptr;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent_v2(context) || call() ||
        cuCtxPopCurrent_v2(&context) || cuDevicePrimaryCtxRelease_v2(0))
        fail("a CUDA call failed");
}

CUdeviceptr number(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace

HmemPair::HmemPair(Kind kind, const Options& options) : Pair(with_hmem(options)) {
    if (kind != Kind::overridden) return;
    use_override_copies(a.domain);
    use_override_copies(b.domain);
}

Memory::Memory(Node& node, Kind kind, const Buffer& contents)
    : kind_(kind), backing_(contents), range_(backing_.whole()) {
    if (kind == Kind::overridden) range_.iov_base = device_address(data());
    if (kind >= Kind::cuda) {
        CUdeviceptr address = 0;
        with_cuda([&] {
            return kind == Kind::cuda ? cuMemAlloc_v2(&address, size())
                                      : cuMemAllocManaged(&address, size(), 1);
        });
        range_.iov_base = reinterpret_cast<void*>(address);
        fill(contents);
    }
    const fi_mr_attr attr =
        region_attributes(range_, kind == Kind::host ? FI_HMEM_SYSTEM : FI_HMEM_CUDA, number(this));
    OK(fi_mr_regattr(node.domain, &attr, 0, mr.out()));
    desc = fi_mr_desc(mr);
    base_ = node.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? number(data()) : 0;
    key_ = fi_mr_key(mr);
}

Memory::~Memory() {
    if (mr) OK(mr.close());
    if (kind_ >= Kind::cuda) with_cuda([&] { return cuMemFree_v2(number(data())); });
}

Buffer Memory::contents() const {
    Buffer copy = backing_;
    if (kind_ >= Kind::cuda) with_cuda([&] { return cuMemcpy(number(copy.data()), number(data()), size()); });
    return copy;
}

void Memory::fill(const Buffer& contents) {
    std::copy(contents.begin(), contents.end(), backing_.begin());
    if (kind_ >= Kind::cuda)
        with_cuda([&] { return cuMemcpy(number(data()), number(contents.data()), size()); });
}

void start(Transfer transfer, Pair& pair, Memory& source, Memory& sink) {
    const size_t size = source.size();
    const Remote from = source.at(pair.to_a), to = sink.at(pair.to_b);
    switch (transfer) {
    case Transfer::send:
        POST(fi_recv(pair.b.ep, sink.data(), size, sink.desc, FI_ADDR_UNSPEC, &sink));
        return POST(fi_send(pair.a.ep, source.data(), size, source.desc, to.peer, &source));
    case Transfer::write:
        return POST(fi_write(pair.a.ep, source.data(), size, source.desc, to.peer, to.addr, to.key, &source));
    case Transfer::read:
        return POST(fi_read(pair.b.ep, sink.data(), size, sink.desc, from.peer, from.addr, from.key, &sink));
    }
}

CudaSubstituteCounts cuda_counts() {
    CudaSubstituteCounts counts{};
    cuda_substitute_counts(&counts);
    return counts;
}

uint64_t copies_made(Kind kind) {
    return kind == Kind::cuda ? cuda_counts().copies : override_copies.calls.load();
}

}  // namespace behaviour
