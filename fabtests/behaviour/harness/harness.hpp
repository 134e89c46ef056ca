// The one header that a test file includes.
#pragma once

#include "harness/basics.hpp"
#include "harness/node.hpp"
#include "harness/process.hpp"
#include "support/catch.hpp"

using namespace behaviour;
