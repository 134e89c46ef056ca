// Variables that look like settings and are none.
#pragma once

#include <unistd.h>

#include <algorithm>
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

inline std::vector<MisspeltSetting> misspelt_settings() {
    constexpr std::string_view prefix = "fi_srd_";
    std::vector<MisspeltSetting> found;
    for (char** entry = environ; entry && *entry; ++entry) {
        const std::string name(*entry, std::strcspn(*entry, "="));
        const std::string lower = parse::lowercase(name);
        if (!lower.starts_with(prefix)) continue;
        const std::string_view typed = std::string_view(lower).substr(prefix.size());
        const auto remoteness = [&](const SettingSpec& spec) {
            const std::string real = parse::lowercase(spec.name);
            // A name that was cut short or added to is near, however many letters that takes.
            const bool related = real.find(typed) != real.npos || typed.find(real) != typed.npos;
            const std::size_t longer = std::max(typed.size(), real.size());
            return std::pair(!related, 100 * edit_distance(typed, real) / longer);
        };
        const SettingSpec& spec = *std::ranges::min_element(setting_specs(), {}, remoteness);
        const std::string nearest = std::string("FI_SRD_") + spec.name;
        if (name != nearest) found.push_back({name, nearest});
    }
    return found;
}

}  // namespace srd
