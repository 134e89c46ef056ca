#pragma once

#include <filesystem>

#include "host/config.hpp"

namespace efasim {

// Writes what the devices add to /sys and /dev, as hooks/overlay.hpp expects it. All hosts share it.
void write_device_tree(const std::filesystem::path& root, const Config& config);

}  // namespace efasim
