#pragma once

#include <cstdint>

namespace efasim {

// Has libefa's calls that post to this ibv_qp, or that poll or arm its completion queues, run the device.
void detour_verbs(std::uint64_t queue_pair, std::uint32_t handle);

}  // namespace efasim
