// Each result, for people and as JSON.
#pragma once

#include <span>

#include "device/status.hpp"
#include "path.hpp"
#include "survey.hpp"

namespace srd::info {

void print_text(const Survey& survey);
void print_text(std::span<const StatusInfo> statuses);
void print_text(const PathReport& report);
void print_text(const Place& server);

void print_json(const Survey& survey);
void print_json(std::span<const StatusInfo> statuses);
void print_json(const PathReport& report);
void print_json(const Place& server);

// Such as FI_ENOTCONN.
std::string error_name(int error);

}  // namespace srd::info
