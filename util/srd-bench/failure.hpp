// A run goes wrong as any of our programs does.
#pragma once

#include "common/failure.hpp"

namespace bench {

using tool::Exit, tool::ExitError, tool::or_fail, tool::printable;

}  // namespace bench
