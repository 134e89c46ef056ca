// Takes the place of this folder in a build without rdma-core's headers.
#include "base/error.hpp"
#include "device/efa/discovery.hpp"

namespace srd::efa {
namespace {

[[noreturn]] void refuse_efa() { refuse(FI_ENODEV, "srd was built without rdma-core"); }

}  // namespace

const std::vector<DeviceInfo>& list_devices() { refuse_efa(); }

std::vector<Placement> list_placements(const Settings&, const PlacementHints&) { refuse_efa(); }

std::unique_ptr<Device> open_device(const DeviceInfo&, const Settings&, bool) { refuse_efa(); }

}  // namespace srd::efa
