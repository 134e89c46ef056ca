#include "memory/mapping_check.hpp"

#include <fstream>

#include "base/descriptor.hpp"
#include "support/catch.hpp"

namespace srd {
namespace {

struct FourPages {
    Bytes pages(std::size_t first, std::size_t count) const {
        return mapping.bytes().subspan(first * page_size(), count * page_size());
    }
    void protect(std::size_t page, int rights) const {
        REQUIRE(::mprotect(&mapping.bytes()[page * page_size()], page_size(), rights) == 0);
    }

    Mapping mapping{4 * page_size()};
};

TEST_CASE_METHOD(FourPages, "the list of mappings says the same when it must be read as text", "[memory]") {
    protect(1, PROT_READ);
    protect(3, PROT_NONE);
    const Descriptor copy(::memfd_create("maps", MFD_CLOEXEC));
    const std::string as_text = concat("/proc/self/fd/", copy.get());
    std::ofstream(as_text) << std::ifstream("/proc/self/maps").rdbuf();

    for (const char* list : {"/proc/self/maps", as_text.c_str()}) {
        CHECK(mappings_allow(pages(0, 1), Touch::write, list));
        CHECK(mappings_allow(pages(0, 3), Touch::read, list));
        CHECK_FALSE(mappings_allow(pages(0, 3), Touch::write, list));
        CHECK_FALSE(mappings_allow(pages(2, 2), Touch::read, list));
        CHECK_FALSE(mappings_allow(Bytes(static_cast<const std::byte*>(nullptr), 1), Touch::read, list));
    }
    CHECK_FALSE(mappings_allow(pages(0, 1), Touch::read, "/nowhere"));
}

TEST_CASE_METHOD(FourPages, "a region passes once its holes are filled, and unused pages stay untouched",
                 "[memory]") {
    protect(3, PROT_NONE);
    MappingCheck check(pages(0, 4), Touch::write);
    const auto use = [&] {
        for (int turn = 0; turn < 200; ++turn) REQUIRE(check.admits(pages(0, 1), Touch::write));
    };
    use();
    CHECK_FALSE(check.passed());
    CHECK_FALSE(check.admits(pages(3, 1), Touch::read));
    protect(3, PROT_READ | PROT_WRITE);
    use();
    CHECK(check.passed());

    std::array<unsigned char, 4> resident{};
    REQUIRE(::mincore(mapping.as<void>(), 4 * page_size(), resident.data()) == 0);
    CHECK(resident == std::array<unsigned char, 4>{1, 0, 0, 0});
}

}  // namespace
}  // namespace srd
