// Each result, for people and as JSON.
#pragma once

#include <span>

#include "device/status.hpp"
#include "path.hpp"
#include "self_test.hpp"
#include "survey.hpp"

namespace srd::info {

void print_text(const Survey& survey);
void print_text(std::span<const StatusInfo> statuses);
void print_text(const PathReport& report);
void print_text(const std::vector<Place>& server);
void print_text(const SelfTest& test);

void print_json(const Survey& survey);
void print_json(std::span<const StatusInfo> statuses);
void print_json(const PathReport& report);
void print_json(const std::vector<Place>& server);
void print_json(const SelfTest& test);

const char* name_of(Assumption::Verdict verdict);
const char* name_of(efa::ForkSafety safety);
// Of a status, such as FI_ENOTCONN.
std::string error_name(int error);

}  // namespace srd::info
