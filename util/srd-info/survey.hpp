// What srd would do on this host, and why.
#pragma once

#include <optional>
#include <vector>

#include "base/misspelt_settings.hpp"
#include "device/efa/discovery.hpp"

namespace srd::info {

struct DeviceReport {
    std::string kind;  // efa, udp or shm
    bool used;
    std::string reason;
    std::string name;  // of the EFA device or the interface
    std::string address;
    std::optional<efa::DeviceInfo> efa;
};

struct EndpointAbilities {
    std::vector<std::string> capabilities;
    std::size_t max_message_size;
    std::size_t inject_size;
    std::size_t transmit_queue_size;
    std::size_t remote_data_size;
};

struct SettingReport {
    std::string name;
    std::string value;
    bool set;
};

struct HostCheck {
    const char* name;
    std::string found;
    std::string remedy;  // empty if all is well
};

struct Survey {
    std::string libfabric;
    std::string provider;  // the library's path
    std::vector<DeviceReport> devices;
    EndpointAbilities abilities;
    std::string registration;
    std::vector<SettingReport> settings;
    std::vector<MisspeltSetting> misspelt;
    std::vector<HostCheck> checks;
};

// Throws unless an endpoint opens.
Survey take_survey(bool provider_path_given);

// `interface` is the one that UDP uses, or is empty on EFA.
std::vector<HostCheck> check_host(const Settings& settings, const std::string& interface);

}  // namespace srd::info
