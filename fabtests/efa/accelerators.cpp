// CUDA memory that the device reaches by itself.
#include "cuda.hpp"
#include "harness/memory.hpp"
#include "launch.hpp"

TEST_CASE("RMA reaches CUDA memory by dma-buf or as peer memory, and is copied without both",
          "[accelerators]") {
    const std::string missing = GENERATE("peer-memory", "dma-buf", "dma-buf,peer-memory");
    if (!in_launch({"--without", missing})) return;
    const bool direct = !contains(missing, ",");
    HmemPair pair(Kind::cuda, device_rma);
    Memory source(pair.a, Kind::cuda, pattern(large)), sink(pair.b, Kind::cuda, Buffer(large));
    CudaSubstituteCounts counts{};
    cuda_substitute_counts(&counts);
    CHECK(counts.synchronous_allocations == 2);
    CHECK(counts.pcie_exports_refused == 2);

    // From a place that is neither the region's start nor a page's.
    constexpr size_t offset = 5000;
    const Remote from = source.at(pair.to_a) + offset;
    POST(fi_read(pair.b.ep, sink.data(), large - offset, sink.desc, from.peer, from.addr, from.key, &sink));
    pair.b.done(&sink);
    CHECK((copies_made(Kind::cuda) == counts.copies) == direct);
    CHECK(pair.b.stat("efa_rdma_reads") == direct);
    CHECK(sink.contents().slice(0, large - offset) == pattern(large).slice(offset, large - offset));
}

TEST_CASE("managed memory, whose pages move, is not given to the device", "[accelerators]") {
    if (!in_launch()) return;
    HmemPair pair(Kind::cuda, device_rma);
    Memory source(pair.a, Kind::managed, pattern(large)), sink(pair.b, Kind::managed, Buffer(large));
    start(Transfer::read, pair, source, sink);
    pair.b.done(&sink);
    CHECK(pair.b.stat("efa_rdma_reads") == 0);
    CHECK(sink.contents() == pattern(large));
}
