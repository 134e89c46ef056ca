#pragma once
namespace srd::rdm {
struct FetchPolicy {};
}  // namespace srd::rdm
