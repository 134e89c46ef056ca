// The device shares the program's heap, which may be full.
#include <sys/resource.h>

#include <atomic>

#include "child.hpp"

using namespace efasim;
using namespace efasim::test;

namespace {

std::atomic<std::size_t> refused_size = SIZE_MAX;

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier): glibc's name
extern "C" void* __libc_malloc(std::size_t size);

extern "C" void* malloc(std::size_t size) noexcept {
    return size == refused_size ? nullptr : __libc_malloc(size);
}

TEST_CASE("a message that finds the heap full arrives later, whole and once", "[driver]") {
    static constexpr std::size_t size = 8900;  // two datagrams
    Node a;
    const Child child(a, [&](Node& node) {
        // With no descriptor for a local link, it goes over UDP.
        const rlimit few{3, 3};
        ::setrlimit(RLIMIT_NOFILE, &few);
        refused_size = size;
        for (std::size_t slot = 0; slot < 4; ++slot) node.receive({node.buffer(size, slot * size)});
        node.send({node.buffer(8)});
        const bool waited = node.status() == 0 && !node.poll(200ms);
        refused_size = SIZE_MAX;
        const bool whole =
            node.next().length == size && std::memcmp(node.memory.data(), a.memory.data(), size) == 0;
        ::_exit(waited && whole && !node.poll(100ms) ? 0 : 1);
    });
    REQUIRE(a.receive({a.buffer(8, size)}) + a.status() == 0);
    REQUIRE(a.send({a.buffer(size)}) == 0);
    CHECK(a.status() == 0);
    CHECK(child.succeeds_within(5s));
}
