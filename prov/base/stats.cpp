#include "base/stats.hpp"

#include <iterator>

namespace srd {
namespace {

constexpr StatField fields[] = {
    {"messages_sent", &Stats::messages_sent},
    {"messages_received", &Stats::messages_received},
    {"unexpected_messages", &Stats::unexpected_messages},
    {"unexpected_bytes", &Stats::unexpected_bytes},
    {"rendezvous_sent", &Stats::rendezvous_sent},
    {"peers_throttled", &Stats::peers_throttled},
    {"peers_paused", &Stats::peers_paused},
    {"rma_reads", &Stats::rma_reads},
    {"rma_writes", &Stats::rma_writes},
    {"atomics", &Stats::atomics},
    {"errors", &Stats::errors},
    {"protocol_violations", &Stats::protocol_violations},
    {"wrong_job_keys", &Stats::wrong_job_keys},
    {"shm_packets_sent", &Stats::shm_packets_sent},
    {"shm_packets_received", &Stats::shm_packets_received},
    {"shm_single_copies", &Stats::shm_single_copies},
    {"udp_packets_sent", &Stats::udp_packets_sent},
    {"udp_packets_received", &Stats::udp_packets_received},
    {"udp_resends", &Stats::udp_resends},
    {"udp_duplicates", &Stats::udp_duplicates},
    {"udp_bad_datagrams", &Stats::udp_bad_datagrams},
    {"udp_congestion_marks", &Stats::udp_congestion_marks},
    {"udp_mtu_reductions", &Stats::udp_mtu_reductions},
    {"efa_packets_sent", &Stats::efa_packets_sent},
    {"efa_packets_received", &Stats::efa_packets_received},
    {"efa_rdma_reads", &Stats::efa_rdma_reads},
    {"efa_rdma_writes", &Stats::efa_rdma_writes},
    {"efa_not_ready", &Stats::efa_not_ready},
    {"efa_bad_packets", &Stats::efa_bad_packets},
    {"efa_packets_gathered", &Stats::efa_packets_gathered},
    {"faults_injected", &Stats::faults_injected},
};
static_assert(sizeof(Stats) == std::size(fields) * sizeof(std::uint64_t), "a counter has no name");

}  // namespace

std::span<const StatField> stat_fields() { return fields; }

std::string to_string(const Stats& stats) {
    std::string text;
    for (const auto& [name, value] : fields) {
        if (!text.empty()) text += ' ';
        text.append(name).append("=").append(std::to_string(stats.*value));
    }
    return text;
}

}  // namespace srd
