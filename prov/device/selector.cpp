#include "device/selector.hpp"

#include <algorithm>
#include <functional>

#include "base/parse.hpp"
#include "base/text.hpp"

namespace srd {
namespace {

using Matcher = std::function<bool(const Interface&)>;

Matcher subnet_matcher(const Gid& gid, std::optional<std::string_view> prefix) {
    const std::size_t address_bits = is_ipv4(gid) ? 32 : 128;
    const std::optional<std::uint64_t> bits = prefix ? parse::integer(*prefix) : address_bits;
    return [=](const Interface& choice) {
        return bits && *bits <= address_bits && is_ipv4(gid) == is_ipv4(choice.gid) &&
               share_prefix(gid, choice.gid, 128 - address_bits + *bits);
    };
}

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

Matcher matcher_for(std::string_view item, std::span<const Interface> choices) {
    const bool exact = item.starts_with('='), starred = item.ends_with('*');
    const std::string name = parse::lowercase(parse::trim(item.substr(exact, item.size() - exact - starred)));
    const auto [address, prefix] = parse::split(name, '/');
    if (const std::optional<Gid> gid = parse_gid(std::string(address))) return subnet_matcher(*gid, prefix);

    Matcher is_named = [=](const Interface& choice) { return parse::lowercase(choice.name) == name; };
    if (!starred && (exact || name.empty() || std::ranges::any_of(choices, is_named))) return is_named;
    return [=](const Interface& choice) {
        // eth1 is no prefix of eth10.
        return parse::lowercase(choice.name).starts_with(name) &&
               (starred || !is_digit(name.back()) || !is_digit(choice.name[name.size()]));
    };
}

}  // namespace

Selection select(std::string_view selector, std::span<const Interface> choices) {
    Selection selection;
    std::vector<std::size_t>& chosen = selection.chosen;
    const auto choose = [&](const Matcher& matches) {
        for (std::size_t index = 0; index < choices.size(); ++index) {
            if (matches(choices[index]) && std::ranges::count(chosen, index) == 0) chosen.push_back(index);
        }
    };
    const std::vector<std::string_view> items = parse::list(selector);
    if (items.empty() || items.front().starts_with('^')) choose([](const Interface&) { return true; });
    bool excluding = false;
    for (const std::string_view item : items) {
        excluding |= item.starts_with('^');
        const Matcher matches = matcher_for(parse::trim(item.substr(item.starts_with('^'))), choices);
        if (excluding)
            std::erase_if(chosen, [&](std::size_t index) { return matches(choices[index]); });
        else if (std::ranges::any_of(choices, matches))
            choose(matches);
        else
            selection.unmatched.emplace_back(item);
    }
    return selection;
}

std::string to_string(std::span<const Interface> choices) {
    std::string text;
    for (const Interface& choice : choices)
        text += concat(text.empty() ? "" : ", ", choice.name, " (", to_string(choice.gid), ')');
    return text;
}

}  // namespace srd
