// Cases for `check-skips` to select.
#include "support/catch.hpp"

TEST_CASE("passes") { SUCCEED(); }

TEST_CASE("skips") {
    const int value = GENERATE(1, 2);
    if (value > 0) SKIP_BECAUSE("it lacks something");
    FAIL();
}

TEST_CASE("fails first") {
    FAIL_CHECK();
    SKIP_BECAUSE("too late");
}
