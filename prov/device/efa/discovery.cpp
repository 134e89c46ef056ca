#include "device/efa/discovery.hpp"

#include "base/error.hpp"
#include "base/log.hpp"
#include "base/parse.hpp"
#include "base/per_process.hpp"
#include "device/efa/device.hpp"
#include "device/selector.hpp"

namespace srd::efa {
namespace {

// Calls `visit` with each verbs device, of any make.
template <class Visit>
void for_each_device(Visit visit) {
    int count = 0;
    const Owned<ibv_device*> list(Verbs::get().get_device_list(&count));
    for (int index = 0; list && index < count; ++index) visit(*list.get()[index]);
}

// The port gives its width and the rate of a lane each as one bit.
std::size_t bits_per_second(const ibv_port_attr& port) {
    constexpr std::array<std::size_t, 9> lanes{1, 4, 8, 12, 2};
    constexpr std::array<std::size_t, 9> megabits{2500,   5000,   10'000, 10'000,
                                                  14'000, 25'000, 50'000, 100'000};
    return lanes[std::countr_zero(port.active_width)] * megabits[std::countr_zero(port.active_speed)] *
           1'000'000;
}

ForkSafety fork_safety() {
    const ibv_fork_status status = uncancelled(Verbs::get().fork_status);
    if (status != IBV_FORK_DISABLED)
        return status == IBV_FORK_ENABLED ? ForkSafety::withheld_pages : ForkSafety::kernel;
    log::warn(
        "EFA will copy all payloads, since a fork would corrupt RDMA on this kernel; use Linux 5.13, or set "
        "RDMAV_FORK_SAFE=1 if no forked child touches the pages of communication buffers");
    return ForkSafety::none;
}

// All domains of a device share one, as each takes a page of the device's doorbells.
std::shared_ptr<ibv_context> open_context(const std::string& name) {
    struct Contexts {
        std::mutex mutex;
        std::map<std::string, std::weak_ptr<ibv_context>> by_name;
    };
    auto& contexts = per_process<Contexts>();
    const std::lock_guard lock(contexts.mutex);
    std::shared_ptr<ibv_context> context = contexts.by_name[name].lock();
    if (context) return context;
    for_each_device([&](ibv_device& device) {
        if (name == device.name) context = Owned<ibv_context>(Verbs::get().open_device(&device));
    });
    if (!context) refuse(FI_ENODEV, "cannot open ", name, "; check that ibv_devinfo still lists it");
    contexts.by_name[name] = context;
    return context;
}

// FI_SRD_IFACE may be meant for UDP, and then allows every device.
std::vector<DeviceInfo> chosen_by(const std::string& selector, const std::vector<DeviceInfo>& devices) {
    // A device goes by its PCI address too.
    std::string by_names;
    for (const std::string_view item : parse::list(selector)) {
        const bool excluding = item.starts_with('^');
        const auto at = std::ranges::find(devices, parse::lowercase(item.substr(excluding)),
                                          [](const DeviceInfo& device) { return device.nic.pci_address; });
        by_names += concat(at == devices.end() ? std::string(item) : (excluding ? "^" : "") + at->name, ',');
    }
    std::vector<Interface> choices;
    choices.reserve(devices.size());
    for (const DeviceInfo& device : devices) choices.push_back({device.name, device.address.gid});
    const Selection selection = select(by_names, choices);
    const auto is_for_efa = [](std::string_view item) {
        return item.starts_with("efa") || item.starts_with("rdmap");
    };
    if (std::ranges::any_of(selection.unmatched, is_for_efa) ||
        (selection.chosen.empty() && selection.unmatched.empty()))
        refuse_setting("IFACE", selector, "the EFA devices here are " + to_string(choices));
    std::vector<DeviceInfo> chosen;
    chosen.reserve(devices.size());
    for (const std::size_t index : selection.chosen) chosen.push_back(devices[index]);
    return chosen.empty() ? devices : chosen;
}

std::optional<DeviceInfo> examine(ibv_device& device) {
    const Verbs& verbs = Verbs::get();
    const Owned<ibv_context> context(verbs.open_device(&device));
    if (!context) {
        log::warn("cannot open ", device.name, " (errno ", errno, "); check the rights to /dev/infiniband");
        return std::nullopt;
    }
    efadv_device_attr efa{};
    ibv_device_attr general{};
    ibv_port_attr port{};
    ibv_gid gid{};
    if (verbs.efa_query_device(context.get(), &efa, sizeof efa) != 0 ||
        verbs.query_device(context.get(), &general) != 0 ||
        verbs.query_port(context.get(), port_number, reinterpret_cast<_compat_ibv_port_attr*>(&port)) != 0 ||
        verbs.query_gid(context.get(), port_number, 0, &gid) != 0 || port.state != IBV_PORT_ACTIVE)
        return std::nullopt;

    const auto hexadecimal = [](std::uint32_t number) { return concat("0x", std::hex, number); };
    NicDetails nic = NicDetails::read(device.ibdev_path);
    nic.vendor_id = hexadecimal(general.vendor_id);
    nic.device_id = hexadecimal(general.vendor_part_id);
    nic.device_version = hexadecimal(general.hw_ver);
    nic.firmware = general.fw_ver;
    nic.link_address = to_string(std::bit_cast<Gid>(gid));
    nic.mtu = port.max_msg_sz;
    nic.bits_per_second = bits_per_second(port);
    const ForkSafety safety = fork_safety();
    if (safety == ForkSafety::none) efa.device_caps &= ~(EFADV_DEVICE_ATTR_CAPS_RDMA_READ | caps_rdma_write);
    return DeviceInfo{
        .name = device.name,
        .address = {.transport = Transport::efa, .gid = std::bit_cast<Gid>(gid)},
        .nic = nic,
        .part_id = general.vendor_part_id,

        .fork_safety = safety,
        .packet_size = port.max_msg_sz,
        .rdma_read = (efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ) != 0,
        .rdma_write = (efa.device_caps & caps_rdma_write) != 0,
        .unsolicited_writes =
            (efa.device_caps & caps_rdma_write) && (efa.device_caps & caps_unsolicited_writes),
        .limits_rnr_retries = (efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RNR_RETRY) != 0,
        .reports_source_gid = (efa.device_caps & EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID) != 0,
        .rdma_size = efa.max_rdma_size,
        .inline_size = efa.inline_buf_size,
        .scatter_entries = efa.max_sq_sge,
        .send_queue_size = efa.max_sq_wr,
        .receive_queue_size = efa.max_rq_wr,
        .completion_queue_size = static_cast<std::uint32_t>(general.max_cqe),
        .max_queue_pairs = general.max_qp,
        .max_address_handles = general.max_ah,
        .max_regions = general.max_mr,
    };
}

std::vector<DeviceInfo> discover() {
    std::vector<DeviceInfo> devices;
    for_each_device([&](ibv_device& device) {
        if (std::optional<DeviceInfo> info = examine(device)) devices.push_back(std::move(*info));
    });
    std::ranges::sort(devices, {}, &DeviceInfo::name);
    // Every process of a host finds the same first device, and no other host has its GID.
    for (DeviceInfo& device : devices) {
        const auto halves = std::bit_cast<std::array<std::uint64_t, 2>>(devices.front().address.gid);
        device.address.host = (halves[0] * 0x9e3779b97f4a7c15 ^ halves[1]) | 1;
    }
    return devices;
}

}  // namespace

const std::vector<DeviceInfo>& list_devices() {
    static const std::vector<DeviceInfo> devices = discover();
    if (devices.empty()) refuse(FI_ENODEV, "rdma-core finds no active EFA device");
    return devices;
}

std::vector<Placement> list_placements(const Settings& settings, const PlacementHints& hints) {
    const std::vector<DeviceInfo> devices = chosen_by(settings.interface, list_devices());
    if (hints.needs_ip || !hints.allow(Transport::efa))
        refuse(FI_ENODATA, "EFA has no host names, ports or socket addresses");
    std::vector<Placement> placements;
    for (const DeviceInfo& device : devices) {
        if ((!hints.domain_name || device.name == hints.domain_name) &&
            (!hints.source || hints.source->first.gid == device.address.gid))
            placements.push_back({device.name, device.address, device.address, device.nic,
                                  std::bind_front(open_device, device)});
    }
    if (placements.empty()) refuse(FI_ENODATA, "no EFA device has the wanted name and address");
    return placements;
}

std::unique_ptr<Device> open_device(const DeviceInfo& info, const Settings& settings, bool serve_regions) {
    return std::make_unique<EfaDevice>(info, open_context(info.name), settings, serve_regions);
}

}  // namespace srd::efa
