// Precompiled for the test programs.
#include "support/catch.hpp"
