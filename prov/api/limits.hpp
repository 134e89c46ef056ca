// What the provider advertises, and the calls enforce.
#pragma once

#include <rdma/fabric.h>

#include "rdm/endpoint.hpp"

namespace srd::api {

inline constexpr const char* provider_name = "srd";

inline constexpr int basic_mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

namespace limits {

inline constexpr std::size_t inject_size = 4096;
inline constexpr std::size_t message_size = SIZE_MAX / 2;
inline constexpr std::size_t datagram_size = 1400;
inline constexpr std::size_t iov_count = Buffers::max_parts;
inline constexpr std::size_t rma_iov_count = rdm::wire::max_ranges;
inline constexpr std::size_t atomic_size = rdm::wire::max_atomic_size;
inline constexpr std::size_t default_queue_size = rdm::Endpoint::default_backlog_limit;
inline constexpr std::size_t queue_size = 1 << 20;
inline constexpr std::size_t error_data_size = 512;
inline constexpr std::size_t connection_data_size = rdm::wire::max_notice_size;
inline constexpr std::size_t contexts = Name::max_contexts;  // of each kind, in a scalable endpoint

// Kept only where they are hinted.
inline constexpr std::uint64_t orders_among_accesses =
    FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW |
    FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW | FI_ORDER_SAR | FI_ORDER_SAW;
inline constexpr std::uint64_t orders_after_sends = FI_ORDER_RAS | FI_ORDER_WAS;

inline constexpr std::uint64_t completion_levels =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
// An endpoint's default operation flags.
inline constexpr std::uint64_t transmit_defaults = FI_COMPLETION | FI_INJECT | FI_TRIGGER | completion_levels;
inline constexpr std::uint64_t receive_defaults = FI_COMPLETION | FI_MULTI_RECV | FI_TRIGGER;

}  // namespace limits
}  // namespace srd::api
