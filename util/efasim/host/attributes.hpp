// The files of a device in sysfs that differ from host to host or from moment to moment. The launch's tree
// has an empty file for each, and the hooks supply the text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace efasim {

// Their paths within a device's folder.
std::vector<std::string> live_attributes();

// `path` is as the program sees it, with no links in it.
std::string read_live_attribute(std::string_view path);

}  // namespace efasim
