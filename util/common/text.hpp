// Figures and tables for people.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <cstring>
#include <vector>

#include "base/text.hpp"

namespace tool {

using srd::printable;

// About three digits, in the largest unit that leaves at least 1.
inline std::string scaled(double value, double step, std::initializer_list<const char*> units) {
    const auto* unit = units.begin();
    for (; value >= step && unit + 1 != units.end(); ++unit) value /= step;
    const bool whole = value >= 100 || value == static_cast<int>(value);
    char text[400];
    std::snprintf(text, sizeof text, "%.*f%s", whole ? 0 : 1, value, *unit);
    return text;
}

inline std::string count_text(double count) { return scaled(count, 1000, {"", "k", "M", "G"}); }
inline std::string percent_text(double share) { return scaled(100 * share, 1, {"%"}); }
inline std::string size_text(std::uint64_t bytes) {
    return scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB"});
}
inline std::string time_text(std::uint64_t nanoseconds) {
    return scaled(static_cast<double>(nanoseconds), 1000, {" ns", " us", " ms", " s"});
}

// For a command that the user is to paste into a shell.
inline std::string shell_word(std::string_view text) {
    const auto is_plain = [](unsigned char letter) {
        return letter < 128 && (std::isalnum(letter) || std::strchr("_-./:,@+", letter));
    };
    if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
    const bool escapes = std::ranges::any_of(
        text, [](unsigned char letter) { return letter < ' ' || letter > '~' || letter == '\''; });
    if (!escapes) return srd::concat('\'', text, '\'');
    std::string word = "$'";
    for (const unsigned char letter : text) {
        std::array<char, 5> code{static_cast<char>(letter)};
        if (!is_plain(letter)) std::snprintf(code.data(), code.size(), "\\x%02x", letter);
        word += code.data();
    }
    return word + '\'';
}

using Lines = std::vector<std::string>;

// Aligns the cells, which may hold any bytes.
inline void add_table(Lines& lines, std::vector<Lines> rows, std::size_t indent = 0) {
    std::vector<std::size_t> widths;
    for (Lines& row : rows) {
        widths.resize(std::max(widths.size(), row.size()));
        for (std::size_t column = 0; column < row.size(); ++column) {
            row[column] = printable(row[column]);
            if (column + 1 < row.size()) widths[column] = std::max(widths[column], row[column].size());
        }
    }
    for (const Lines& row : rows) {
        std::string line(indent, ' ');
        for (std::size_t column = 0; column < row.size(); ++column) {
            line += row[column];
            if (column + 1 < row.size()) line.append(widths[column] + 2 - row[column].size(), ' ');
        }
        lines.push_back(line.erase(line.find_last_not_of(' ') + 1));
    }
}

}  // namespace tool
