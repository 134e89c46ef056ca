#include "memory/huge_mapping.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "memory/process.hpp"
#include "support/catch.hpp"

namespace srd::test {
namespace {

// qemu-user accepts the advice and drops it.
bool huge_page_advice_shows() {
    void* const probe = ::mmap(nullptr, MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(probe != MAP_FAILED);
    const bool shows = ::madvise(probe, MiB, MADV_HUGEPAGE) == 0 && has_vm_flag(probe, "hg");
    ::munmap(probe, MiB);
    return shows;
}

TEST_CASE("a huge mapping is aligned, zeroed and as long as was asked", "[memory]") {
    const std::size_t size = GENERATE(as<std::size_t>(), 1, 4097, 2 * MiB, 3 * MiB + 1);
    const Mapping mapping = map_huge_pages(size);
    const MutableBytes bytes = mapping.bytes();
    CHECK(reinterpret_cast<std::uintptr_t>(bytes.data()) % huge_page_size() == 0);
    CHECK(bytes.size() == size);
    CHECK(std::ranges::all_of(bytes, [](std::byte value) { return value == std::byte{0}; }));
}

TEST_CASE("a huge mapping asks for huge pages", "[memory]") {
    if (!huge_page_advice_shows()) SKIP_BECAUSE("this kernel or emulator has no transparent huge pages");
    CHECK(has_vm_flag(map_huge_pages(huge_page_size()).bytes().data(), "hg"));
}

TEST_CASE("a child's writes to a huge mapping stay its own", "[memory]") {
    const Mapping mapping = map_huge_pages(MiB);
    CHECK(in_child([&] { return (mapping.bytes()[0] = std::byte{1}) == std::byte{1}; }) == Outcome::passed);
    CHECK(mapping.bytes()[0] == std::byte{0});
}

TEST_CASE("a huge mapping lasts as long as its last owner", "[memory]") {
    std::optional<Mapping> first(map_huge_pages(MiB));
    std::byte* const start = first->bytes().data();
    std::optional<Mapping> second(std::move(first));
    first = std::nullopt;
    CHECK(second->bytes().data() == start);
    CHECK(::msync(start, MiB, MS_ASYNC) == 0);
    second.reset();
    CHECK(::msync(start, MiB, MS_ASYNC) != 0);
}

TEST_CASE("a huge mapping refuses an impossible size", "[memory]") {
    const auto error_for = [](std::size_t size) {
        try {
            const Mapping mapping = map_huge_pages(size);
            return 0;
        } catch (const Error& error) {
            return error.code();
        }
    };
    CHECK(error_for(0) == FI_EINVAL);
    CHECK(error_for(std::size_t{1} << 62) == FI_ENOMEM);
    CHECK(error_for(SIZE_MAX) == FI_ENOMEM);
}

}  // namespace
}  // namespace srd::test
