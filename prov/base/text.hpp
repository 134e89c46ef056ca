#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace srd {

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
    std::ostringstream text;
    text.exceptions(std::ios::badbit);  // or a failed allocation would just cut the text short
    text.imbue(std::locale::classic());
    (text << ... << parts);
    return std::move(text).str();
}

// One line of plain ASCII. Users, peers and other programs get quoted, and none may steer the terminal.
inline std::string printable(std::string_view text) {
    constexpr std::string_view digits = "0123456789abcdef";
    std::string line;
    for (const char c : text) {
        const auto byte = static_cast<unsigned char>(c);
        if (byte >= ' ' && byte <= '~')
            line += c;
        else if (c == '\n' || c == '\t')
            line += ' ';
        else
            line += {'\\', 'x', digits[byte >> 4], digits[byte & 15]};
    }
    return line.erase(line.find_last_not_of(' ') + 1);
}

}  // namespace srd
