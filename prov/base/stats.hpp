#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace srd {

// One endpoint's counters. The manual says what each one means.
struct Stats {
    std::uint64_t messages_sent = 0;
    std::uint64_t messages_received = 0;
    std::uint64_t unexpected_messages = 0;
    std::uint64_t unexpected_bytes = 0;
    std::uint64_t rendezvous_sent = 0;
    std::uint64_t peers_throttled = 0;
    std::uint64_t peers_paused = 0;
    std::uint64_t rma_reads = 0;
    std::uint64_t rma_writes = 0;
    std::uint64_t atomics = 0;
    std::uint64_t errors = 0;
    std::uint64_t protocol_violations = 0;
    std::uint64_t wrong_job_keys = 0;
    std::uint64_t shm_packets_sent = 0;
    std::uint64_t shm_packets_received = 0;
    std::uint64_t shm_single_copies = 0;
    std::uint64_t udp_packets_sent = 0;
    std::uint64_t udp_packets_received = 0;
    std::uint64_t udp_resends = 0;
    std::uint64_t udp_duplicates = 0;
    std::uint64_t udp_bad_datagrams = 0;
    std::uint64_t udp_congestion_marks = 0;
    std::uint64_t udp_mtu_reductions = 0;
    std::uint64_t efa_packets_sent = 0;
    std::uint64_t efa_packets_received = 0;
    std::uint64_t efa_rdma_reads = 0;
    std::uint64_t efa_rdma_writes = 0;
    std::uint64_t efa_not_ready = 0;
    std::uint64_t efa_bad_packets = 0;
    std::uint64_t efa_packets_gathered = 0;
    std::uint64_t faults_injected = 0;
};

struct StatField {
    const char* name;
    std::uint64_t Stats::*value;
};

std::span<const StatField> stat_fields();

// "name=value name=value ..."
std::string to_string(const Stats& stats);

}  // namespace srd
