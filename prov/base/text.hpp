#pragma once

#include <sstream>
#include <string>

namespace srd {

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
    std::ostringstream text;
    text.exceptions(std::ios::badbit);  // or a failed allocation would just cut the text short
    text.imbue(std::locale::classic());
    (text << ... << parts);
    return std::move(text).str();
}

}  // namespace srd
