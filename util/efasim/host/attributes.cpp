#include "attributes.hpp"

#include <iomanip>

#include "ledger.hpp"

namespace efasim {
namespace {

constexpr std::string_view gid_file = "ports/1/gids/0", guid_file = "node_guid", state_file = "ports/1/state",
                           physical_state_file = "ports/1/phys_state",
                           counters_folder = "ports/1/hw_counters/";

// The driver's name for the sum of some of our counts.
struct HardwareCounter {
    std::string_view name;
    std::vector<Count> parts;
};

std::vector<HardwareCounter> hardware_counters() {
    using enum Count;
    return {{"tx_bytes", {send_bytes, datagram_bytes, write_bytes, served_read_bytes}},
            {"tx_pkts", {packets}},
            {"rx_bytes", {receive_bytes, read_bytes, served_write_bytes}},
            {"send_wrs", {sends, datagrams}},
            {"send_bytes", {send_bytes, datagram_bytes}},
            {"recv_wrs", {receives}},
            {"recv_bytes", {receive_bytes}},
            {"rdma_read_wrs", {reads}},
            {"rdma_read_bytes", {read_bytes}},
            {"rdma_read_resp_bytes", {served_read_bytes}},
            {"rdma_write_wrs", {writes}},
            {"rdma_write_bytes", {write_bytes}},
            {"rdma_write_recv_bytes", {served_write_bytes}}};
}

// "fe80:0000:..."
std::string in_groups(std::span<const std::uint8_t> bytes) {
    std::string text;
    for (std::size_t index = 0; index < bytes.size(); index += 2) {
        text += srd::concat(index > 0 ? ":" : "", std::hex, std::setfill('0'), std::setw(4),
                            bytes[index] << 8 | bytes[index + 1]);
    }
    return text;
}

std::string attribute_of(unsigned device, std::string_view file) {
    const Config& config = Config::current();
    if (file == gid_file) return in_groups(gid_of(config.device_id(device)));
    if (file == guid_file)
        return in_groups(std::span<const std::uint8_t>(gid_of(DeviceId{config.guid(device)})).last(8));
    const bool down = Ledger::current()->state_of(config.host, device).is_down(srd::Clock::now());
    if (file == state_file) return down ? "1: DOWN" : "4: ACTIVE";
    if (file == physical_state_file) return down ? "2: Polling" : "5: LinkUp";
    std::uint64_t sum = 0;
    for (const auto& [name, parts] : hardware_counters()) {
        if (file != srd::concat(counters_folder, name)) continue;
        for (const Count part : parts) sum += Ledger::current()->total(part, config.host, device);
    }
    return std::to_string(sum);
}

}  // namespace

std::vector<std::string> live_attributes() {
    std::vector<std::string> files{std::string(gid_file), std::string(guid_file), std::string(state_file),
                                   std::string(physical_state_file)};
    for (const HardwareCounter& counter : hardware_counters())
        files.push_back(srd::concat(counters_folder, counter.name));
    return files;
}

std::string read_live_attribute(std::string_view path) {
    const Config& config = Config::current();
    for (unsigned device = 0; device < config.devices; ++device) {
        const std::string folder = "/infiniband/" + config.profile().name_of(device) + '/';
        if (const std::size_t start = path.find(folder); start != std::string_view::npos)
            return attribute_of(device, path.substr(start + folder.size())) + '\n';
    }
    srd::refuse(ENODEV, "no device has ", path);
}

}  // namespace efasim
