// The orders that are kept where they are hinted.
#include <random>

#include "harness/harness.hpp"

namespace {

constexpr uint64_t rma_orders = FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW;

}  // namespace

TEST_CASE("the RMA orders are granted when hinted, for any size", "[orders][info]") {
    const uint64_t order =
        GENERATE(FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW | FI_ORDER_SAW, rma_orders,
                 FI_ORDER_RMA_RAR | FI_ORDER_RMA_WAR | FI_ORDER_SAR, FI_ORDER_RAS | FI_ORDER_WAS);
    const Info info = query(hints_for({.order = order})), usual = query(hints_for());
    REQUIRE((info && usual));
    CHECK(has(info->tx_attr->msg_order & info->rx_attr->msg_order, order));
    const fi_ep_attr& sizes = *info->ep_attr;
    CHECK((sizes.max_order_raw_size & sizes.max_order_war_size & sizes.max_order_waw_size) == SIZE_MAX);
    CHECK((usual->tx_attr->msg_order & order) == 0);
}

TEST_CASE("overlapping reads, writes and atomics of any size take effect in the order of posting",
          "[orders]") {
    Pair pair({.mr_mode = EACH_MR_MODE, .order = rma_orders});
    Buffer memory = pattern(384 * KiB), model = memory;
    const Region region(pair.b, memory);
    REQUIRE(works(pair.a, pair.to_b, pair.b));
    std::mt19937 random(16);
    std::deque<Buffer> buffers, expected;
    for (int step = 0; step < 60; ++step) {
        const size_t size = std::array<size_t, 5>{8, 400, 2 * KiB, 30 * KiB, 300 * KiB}[random() % 5];
        const size_t offset = random() % 32 * 8;
        const Remote place = region.at(pair.to_b) + offset;
        if (random() % 2) {
            pair.a.write(buffers.emplace_back(pattern(size, step)), place);
            std::copy(buffers.back().begin(), buffers.back().end(), model.begin() + offset);
            expected.push_back(buffers.back());
            continue;
        }
        expected.push_back(model.slice(offset, size));
        Buffer& into = buffers.emplace_back(size);
        if (size > 8) pair.a.read(into, place);
        if (size == 8) pair.a.fetch_add(*reinterpret_cast<uint64_t*>(into.data()), place);
        if (size == 8) ++*reinterpret_cast<uint64_t*>(model.data() + offset);
    }
    for (size_t left = buffers.size(); left > 0; --left) REQUIRE(pair.a.next() == succeeded);
    CHECK(buffers == expected);
    CHECK(memory == model);
}

TEST_CASE("a send arrives after the write or the read before it", "[orders]") {
    Pair pair({.mr_mode = EACH_MR_MODE, .order = FI_ORDER_SAW | FI_ORDER_SAR});
    for (const size_t size : {size_t{8}, medium, large}) {
        Buffer memory(size), out = pattern(size), in(size), signal(8), heard(8);
        const Region region(pair.b, memory);
        pair.b.receive(heard);
        pair.a.write(out, region.at(pair.to_b));
        pair.a.send(signal, pair.to_b);
        pair.b.done(&heard);
        CHECK(memory == out);

        pair.b.receive(heard);
        pair.a.read(in, region.at(pair.to_b));
        pair.a.send(signal, pair.to_b);
        pair.b.done(&heard);
        memory.scribble();
        for (const Buffer* buffer : {&out, &signal, &in, &signal}) pair.a.done(buffer);
        CHECK(in == out);
    }
}

TEST_CASE("a read or a write of a mapped heap does not pass the send before it", "[orders]") {
    if (on_accelerator()) SKIP_BECAUSE("it is about host memory");
    Pair pair({.order = FI_ORDER_RAS | FI_ORDER_WAS});
    void* base = nullptr;
    Handle<fid_mr> heap;
    OK(heap_of(pair.b).open_mapped(pair.b.domain, 4 * KiB, any_access, 1, 0, &base, heap.out(), nullptr));
    const Remote place{pair.to_b, 0, fi_mr_key(heap)};
    for (uint64_t round = 0; round < 8; ++round) {
        Buffer sent = pattern(8, round), written = pattern(8, round + 100), read(8);
        OK(fi_trecv(pair.b.ep, base, 8, nullptr, FI_ADDR_UNSPEC, 0, 0, base));
        pair.a.send(sent, pair.to_b);
        pair.a.read(read, place);
        pair.a.write(written, place);
        for (const Buffer* buffer : {&sent, &read, &written}) pair.a.done(buffer);
        pair.b.done(base);
        CHECK((read == sent && Buffer(base, 8) == written));
    }
}
