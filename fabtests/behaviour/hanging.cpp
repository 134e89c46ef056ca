// A peer whose memory hangs, as on a file system that has.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "faults.hpp"

namespace {

// Reading its last page blocks for good. Null if this user may not have userfaultfd.
void* map_memory_that_hangs(size_t size) {
    const size_t page = getpagesize();
    void* const memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uffdio_api api{.api = UFFD_API};
    uffdio_register last_page{.range = {reinterpret_cast<uintptr_t>(memory) + size - page, page},
                              .mode = UFFDIO_REGISTER_MODE_MISSING};
    const int faults = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC));
    if (ioctl(faults, UFFDIO_API, &api) != 0 || ioctl(faults, UFFDIO_REGISTER, &last_page) != 0)
        return nullptr;
    return memset(memory, 1, size - page);
}

}  // namespace

TEST_CASE("a sender that hangs in mid-copy times out, and holds up nothing else", "[hardship]") {
    if (over_efa()) SKIP_BECAUSE("pinning would hang first, before anything is sent");
    // Long enough that the message is announced before its sender comes to that page.
    constexpr size_t size = 20 * MiB;
    static void* hanging;
    const Setting timeout("FI_SRD_TIMEOUT_MS", "500");
    Process sender;
    Node node, healthy;
    sender.connect(node);
    if (!sender.run([](Child&) { return (hanging = map_memory_that_hangs(size)) != nullptr; }))
        SKIP_BECAUSE("this user may not have userfaultfd");

    Buffer in(size), other(small);
    Region region(node, in), unrelated(node, other);
    node.receive(in, 7);
    sender.start([](Child& child) {
        POST(fi_tsend(child.node.ep, hanging, size, nullptr, child.parent, 7, nullptr));
    });
    until([&] { return in.front() == 1; });
    CHECK(unrelated.mr.close() == 0);
    CHECK(works(healthy, healthy.insert(node), node));
    CHECK(node.result(&in).prov_errno == FI_SRD_STATUS_UNRESPONSIVE);
    CHECK(region.mr.close() == 0);
    CHECK(node.ep.close() == 0);
    sender.kill();
}
