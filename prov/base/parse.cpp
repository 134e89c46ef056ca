#include "base/parse.hpp"

#include <charconv>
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

std::optional<std::uint64_t> with_unit(std::string_view text, std::initializer_list<Unit> units) {
    const auto number = take_number<std::uint64_t>(text);
    if (!number) return std::nullopt;
    const std::string suffix = lowercase(text);
    for (const Unit& unit : units) {
        std::uint64_t product = 0;
        if (suffix == unit.suffix && !__builtin_mul_overflow(*number, unit.factor, &product)) return product;
    }
    return std::nullopt;
}

}  // namespace

std::string_view trim(std::string_view text) {
    constexpr std::string_view spaces = " \t\r\n";
    const std::size_t first = text.find_first_not_of(spaces);
    if (first == std::string_view::npos) return {};
    return text.substr(first, text.find_last_not_of(spaces) - first + 1);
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

std::optional<bool> boolean(std::string_view text) {
    const std::string word = lowercase(trim(text));
    if (word == "1" || word == "yes" || word == "on" || word == "true") return true;
    if (word == "0" || word == "no" || word == "off" || word == "false") return false;
    return std::nullopt;
}

std::optional<std::uint64_t> integer(std::string_view text) { return with_unit(text, {{"", 1}}); }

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
    const auto microseconds = with_unit(text, {{"us", 1}, {"µs", 1}, {"ms", 1'000}, {"s", 1'000'000}});
    if (!microseconds || *microseconds > std::uint64_t{24h / 1us}) return std::nullopt;
    return std::chrono::microseconds(*microseconds);
}

std::optional<double> probability(std::string_view text) {
    const auto number = take_number<double>(text);
    if (!number || !(text.empty() || text == "%")) return std::nullopt;
    const double fraction = text.empty() ? *number : *number / 100;
    return fraction >= 0 && fraction <= 1 ? std::optional(fraction) : std::nullopt;
}

}  // namespace srd::parse
