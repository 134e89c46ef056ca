// What --json prints. The library is slow to compile: include this in one file of each program.
#pragma once

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

namespace tool {

using Json = nlohmann::ordered_json;

template <typename Value>
Json or_null(const std::optional<Value>& value) {
    return value ? Json(*value) : Json();
}

inline Json unless_empty(const std::string& text) { return text.empty() ? Json() : Json(text); }

enum class Layout { indented = 2, one_line = -1 };

// Plain ASCII. Bytes that are not UTF-8 become U+FFFD.
inline void print(const Json& document, Layout layout = Layout::indented) {
    std::cout << document.dump(static_cast<int>(layout), ' ', true, Json::error_handler_t::replace) << '\n';
}

}  // namespace tool
