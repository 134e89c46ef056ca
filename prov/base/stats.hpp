// One endpoint's counters. The manual says what each one means.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace srd {

// One list gives both the fields and the names that users see.
// clang-format off
#define SRD_STATS(each) \
    each(messages_sent) \
    each(messages_received) \
    each(unexpected_messages) \
    each(unexpected_bytes) \
    each(rendezvous_sent) \
    each(peers_throttled) \
    each(peers_paused) \
    each(rma_reads) \
    each(rma_writes) \
    each(atomics) \
    each(errors) \
    each(protocol_violations) \
    each(wrong_job_keys) \
    each(shm_packets_sent) \
    each(shm_packets_received) \
    each(shm_single_copies) \
    each(shm_ipc_copies) \
    each(shm_mapped_accesses) \
    each(udp_packets_sent) \
    each(udp_packets_received) \
    each(udp_resends) \
    each(udp_duplicates) \
    each(udp_bad_datagrams) \
    each(udp_congestion_marks) \
    each(udp_mtu_reductions) \
    each(udp_datagrams_spread) \
    each(udp_rail_failures) \
    each(efa_packets_sent) \
    each(efa_packets_received) \
    each(efa_rdma_reads) \
    each(efa_rdma_writes) \
    each(efa_not_ready) \
    each(efa_bad_packets) \
    each(efa_packets_gathered) \
    each(efa_packets_inlined) \
    each(faults_injected) \
    each(datagrams_dropped) \
    each(scalable_contexts) \
    each(shared_contexts) \
    each(connections)
// clang-format on

struct Stats {
#define SRD_FIELD(name) std::uint64_t name = 0;
    SRD_STATS(SRD_FIELD)
#undef SRD_FIELD

    std::uint64_t packets_within_host() const { return shm_packets_sent + shm_packets_received; }
};

struct StatField {
    const char* name;
    std::uint64_t Stats::*value;
};

inline std::span<const StatField> stat_fields() {
#define SRD_NAMED_FIELD(name) {#name, &Stats::name},
    static constexpr StatField fields[] = {SRD_STATS(SRD_NAMED_FIELD)};
#undef SRD_NAMED_FIELD
    return fields;
}

// "name=value name=value ..."
inline std::string to_string(const Stats& stats) {
    std::string text;
    for (const auto& [name, value] : stat_fields()) {
        if (!text.empty()) text += ' ';
        text.append(name).append("=").append(std::to_string(stats.*value));
    }
    return text;
}

}  // namespace srd
