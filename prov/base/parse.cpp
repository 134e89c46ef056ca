#include "base/parse.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>

namespace srd::parse {
namespace {

struct Unit {
    std::string_view suffix;
    std::uint64_t factor;
};

// Reads a number off the front of `text`, and leaves what follows it.
template <class Number>
std::optional<Number> take_number(std::string_view& text) {
    text = trim(text);
    Number number{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc{}) return std::nullopt;
    text = trim(text.substr(end - text.data()));
    return number;
}

// A fraction needs a unit that can be divided, since a bare 10.000 may well mean ten thousand.
std::optional<std::uint64_t> with_unit(std::string_view text, std::initializer_list<Unit> units) {
    text = trim(text);
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
    const std::string suffix = lowercase(trim(text.substr(digits.size())));
    const auto* unit = std::ranges::find(units, suffix, &Unit::suffix);
    if (unit == units.end()) return std::nullopt;
    if (digits.find('.') == std::string_view::npos) {
        const auto number = take_number<std::uint64_t>(text);
        std::uint64_t product = 0;
        if (!number || __builtin_mul_overflow(*number, unit->factor, &product)) return std::nullopt;
        return product;
    }
    const double product = std::round(real(digits).value_or(-1) * static_cast<double>(unit->factor));
    if (unit->factor == 1 || product < 0 || product >= 0x1p63) return std::nullopt;
    return static_cast<std::uint64_t>(product);
}

}  // namespace

std::string_view trim(std::string_view text) {
    constexpr std::string_view spaces = " \t\r\n";
    const std::size_t first = text.find_first_not_of(spaces);
    if (first == std::string_view::npos) return {};
    return text.substr(first, text.find_last_not_of(spaces) - first + 1);
}

std::string_view unquote(std::string_view text) {
    text = trim(text);
    const bool quoted =
        text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
    return quoted ? trim(text.substr(1, text.size() - 2)) : text;
}

std::string lowercase(std::string_view text) {
    std::string lower(text);
    for (char& letter : lower) {
        if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
    }
    return lower;
}

std::pair<std::string_view, std::optional<std::string_view>> split(std::string_view text, char separator) {
    const std::size_t at = text.find(separator);
    if (at == std::string_view::npos) return {trim(text), std::nullopt};
    return {trim(text.substr(0, at)), trim(text.substr(at + 1))};
}

std::vector<std::string_view> list(std::string_view text) {
    std::vector<std::string_view> items;
    for (std::optional rest = text; rest;) {
        const auto [item, others] = split(*rest, ',');
        if (!item.empty()) items.push_back(item);
        rest = others;
    }
    return items;
}

std::optional<HostAndPort> host_and_port(std::string_view text) {
    text = trim(text);
    auto [host, port] = std::ranges::count(text, ':') == 1 ? split(text, ':') : std::pair(text, std::nullopt);
    if (text.starts_with('[')) {
        const auto [inside, after] = split(text.substr(1), ']');
        if (!after || !(after->empty() || after->starts_with(':'))) return std::nullopt;
        host = inside;
        port = after->empty() ? std::nullopt : std::optional(after->substr(1));
    }
    const std::uint64_t number = integer(port.value_or("0")).value_or(UINT64_MAX);
    if (host.empty() || number > UINT16_MAX) return std::nullopt;
    return HostAndPort{std::string(host),
                       port ? std::optional(static_cast<std::uint16_t>(number)) : std::nullopt};
}

std::optional<bool> boolean(std::string_view text) {
    const std::string word = lowercase(trim(text));
    if (word == "1" || word == "yes" || word == "on" || word == "true") return true;
    if (word == "0" || word == "no" || word == "off" || word == "false") return false;
    return std::nullopt;
}

std::optional<std::uint64_t> integer(std::string_view text) { return with_unit(text, {{"", 1}}); }

std::optional<double> real(std::string_view text) {
    const auto number = take_number<double>(text);
    return number && text.empty() && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<std::uint64_t> size(std::string_view text) {
    constexpr std::uint64_t k = 1 << 10, m = 1 << 20, g = 1 << 30;
    return with_unit(text, {{"", 1},
                            {"b", 1},
                            {"k", k},
                            {"kb", k},
                            {"kib", k},
                            {"m", m},
                            {"mb", m},
                            {"mib", m},
                            {"g", g},
                            {"gb", g},
                            {"gib", g}});
}

std::optional<Duration> duration(std::string_view text) {
    if (integer(text) == 0U) return 0s;
    constexpr std::uint64_t us = 1000, ms = 1000 * us, s = 1000 * ms;
    const auto nanoseconds = with_unit(
        text, {{"us", us}, {"µs", us}, {"ms", ms}, {"s", s}, {"sec", s}, {"min", 60 * s}, {"h", 3600 * s}});
    if (!nanoseconds || *nanoseconds > std::uint64_t{24h / 1ns}) return std::nullopt;
    return std::chrono::nanoseconds(*nanoseconds);
}

std::optional<Duration> milliseconds(std::string_view text) {
    return integer(text) ? duration(std::string(text) + "ms") : duration(text);
}

std::optional<double> probability(std::string_view text) {
    if (integer(text) == 1U) return std::nullopt;  // 1% or 100%
    const auto number = take_number<double>(text);
    if (!number || !(text.empty() || text == "%")) return std::nullopt;
    const double fraction = text.empty() ? *number : *number / 100;
    return fraction >= 0 && fraction <= 1 ? std::optional(fraction) : std::nullopt;
}

}  // namespace srd::parse
