#include "api/nic.hpp"

#include <cstdio>

#include "api/object.hpp"

namespace srd::api {
namespace {

std::string hexadecimal(std::uint32_t number) { return concat("0x", std::hex, number); }

class Nic final : public Object<Nic, fid_nic, FI_CLASS_NIC> {
public:
    explicit Nic(const efa::DeviceInfo& info)
        : Object(nullptr),
          info_(info),
          part_(hexadecimal(info.part_id)),
          version_(hexadecimal(info.hardware_version)),
          vendor_(hexadecimal(info.vendor_id)),
          address_(to_string(info.address.gid)),
          device_{info_.name.data(), part_.data(),   version_.data(),
                  vendor_.data(),    driver_.data(), info_.firmware.data()},
          link_{address_.data(), info.packet_size, 0, FI_LINK_UP, network_.data()} {
        fi_pci_attr& pci = bus_.attr.pci;
        if (std::sscanf(info.pci_address.c_str(), "%hx:%hhx:%hhx.%hhx", &pci.domain_id, &pci.bus_id,
                        &pci.device_id, &pci.function_id) == 4)
            bus_.bus_type = FI_BUS_PCI;
        device_attr = &device_;
        bus_attr = &bus_;
        link_attr = &link_;
    }

    void control(int command, void* argument) {
        if (command != FI_DUP) return Object::control(command, argument);
        open_object<Nic>(static_cast<fid_nic**>(argument), info_);
    }

    // In the layout of fi_tostr, within an fi_info.
    std::string to_text() const {
        return concat("    nic:\n        fi_device_attr:\n            name: ", info_.name,
                      "\n            device_id: ", part_, "\n            device_version: ", version_,
                      "\n            vendor_id: ", vendor_, "\n            driver: ", driver_,
                      "\n            firmware: ", info_.firmware,
                      "\n        fi_bus_attr:\n            pci: ", info_.pci_address,
                      "\n        fi_link_attr:\n            address: ", address_,
                      "\n            mtu: ", link_.mtu,
                      "\n            state: FI_LINK_UP\n            network_type: ", network_, '\n');
    }

private:
    efa::DeviceInfo info_;
    std::string part_, version_, vendor_, address_, driver_ = "efa", network_ = "Ethernet";
    fi_device_attr device_;
    fi_bus_attr bus_{};
    fi_link_attr link_;
};

}  // namespace

fid_nic* describe_nic(const efa::DeviceInfo& device) { return new Nic(device); }

}  // namespace srd::api
