#pragma once

#include "base/printable.hpp"

namespace tool {

using srd::printable;

}  // namespace tool
