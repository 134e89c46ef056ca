#include "api/nic.hpp"

#include <cstdio>

#include "api/object.hpp"

namespace srd::api {
namespace {

class Nic final : public Object<Nic, fid_nic, FI_CLASS_NIC> {
public:
    explicit Nic(NicDetails details)
        : Object(nullptr),
          details_(std::move(details)),
          device_{details_.name.data(),      details_.device_id.data(), details_.device_version.data(),
                  details_.vendor_id.data(), details_.driver.data(),    details_.firmware.data()},
          link_{details_.link_address.data(), details_.mtu, details_.bits_per_second, FI_LINK_UP,
                network_type_.data()} {
        fi_pci_attr& pci = bus_.attr.pci;
        if (std::sscanf(details_.pci_address.c_str(), "%hx:%hhx:%hhx.%hhx", &pci.domain_id, &pci.bus_id,
                        &pci.device_id, &pci.function_id) == 4)
            bus_.bus_type = FI_BUS_PCI;
        device_attr = &device_;
        bus_attr = &bus_;
        link_attr = &link_;
    }

    void control(int command, void* argument) {
        if (command != FI_DUP) return Object::control(command, argument);
        open_object<Nic>(static_cast<fid_nic**>(argument), details_);
    }

    // In the layout of fi_tostr, within an fi_info.
    std::string to_text() const {
        const auto block = [](const char* name) { return concat("        ", name, ":\n"); };
        const auto field = [](const char* name, const auto& value) {
            return concat("            ", name, ": ", value, '\n');
        };
        return concat(
            "    nic:\n", block("fi_device_attr"), field("name", details_.name),
            field("device_id", details_.device_id), field("device_version", details_.device_version),
            field("vendor_id", details_.vendor_id), field("driver", details_.driver),
            field("firmware", details_.firmware), block("fi_bus_attr"), field("pci", details_.pci_address),
            block("fi_link_attr"), field("address", details_.link_address), field("mtu", link_.mtu),
            field("speed", link_.speed), field("state", "FI_LINK_UP"), field("network_type", network_type_));
    }

private:
    NicDetails details_;
    std::string network_type_ = "Ethernet";
    fi_device_attr device_;
    fi_bus_attr bus_{};
    fi_link_attr link_;
};

}  // namespace

fid_nic* make_nic(const NicDetails& details) { return new Nic(details); }

}  // namespace srd::api
