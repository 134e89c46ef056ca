// Variables that look like settings and are none.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/parse.hpp"
#include "base/settings.hpp"

namespace srd {

// How many letters must be added, dropped or changed.
inline std::size_t edit_distance(std::string_view from, std::string_view to) {
    std::vector<std::size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : from) {
        std::size_t diagonal = row[0]++;
        for (std::size_t index = 1; index < row.size(); ++index) {
            const std::size_t changed = std::exchange(diagonal, row[index]) + (letter != to[index - 1]);
            row[index] = std::min({changed, row[index] + 1, row[index - 1] + 1});
        }
    }
    return row.back();
}

// It has no value, which may be a job key.
struct MisspeltSetting {
    std::string name;
    std::string nearest;
};

inline std::string letters_of(std::string_view name) {
    std::string letters = parse::lowercase(name);
    std::erase_if(letters, [](char letter) { return letter == '_' || letter == '-'; });
    return letters;
}

// Such as FI_SDR_AUTH_KEY or SRD_AUTH_KEY. Other providers have settings that end alike.
inline bool has_wrong_prefix(std::string_view name, const SettingSpec& spec) {
    const std::string letters = letters_of(name), ending = letters_of(spec.name);
    if (!letters.ends_with(ending)) return false;
    const std::string_view prefix(letters.data(), letters.size() - ending.size());
    const auto is_near = [&](std::string_view real) {
        return std::ranges::is_permutation(prefix, real) ||
               (prefix.size() > 3 && edit_distance(prefix, real) <= 1);
    };
    return is_near("fisrd") || is_near("srd") || prefix == "fiofisrd";
}

inline const SettingSpec* setting_meant_by(std::string_view name) {
    constexpr std::string_view prefix = "fi_srd_";
    const std::span specs = setting_specs();
    const std::string lower = parse::lowercase(name);
    if (!lower.starts_with(prefix)) {
        const auto found = std::ranges::find_if(
            specs, [&](const SettingSpec& spec) { return has_wrong_prefix(name, spec); });
        return found == specs.end() ? nullptr : &*found;
    }
    const std::string_view typed = std::string_view(lower).substr(prefix.size());
    const auto remoteness = [&](const SettingSpec& spec) {
        const std::string real = parse::lowercase(spec.name);
        // A name that was cut short or added to is near, however many letters that takes.
        const bool related = real.find(typed) != real.npos || typed.find(real) != typed.npos;
        const std::size_t longer = std::max(typed.size(), real.size());
        return std::pair(!related, 100 * edit_distance(typed, real) / longer);
    };
    return &*std::ranges::min_element(specs, {}, remoteness);
}

inline std::vector<MisspeltSetting> misspelt_settings() {
    std::vector<MisspeltSetting> found;
    for (char** entry = environ; entry && *entry; ++entry) {
        const std::string name(*entry, std::strcspn(*entry, "="));
        const SettingSpec* const spec = setting_meant_by(parse::trim(name));
        if (!spec) continue;
        const std::string nearest = std::string("FI_SRD_") + spec->name;
        if (name != nearest) found.push_back({name, nearest});
    }
    return found;
}

}  // namespace srd
