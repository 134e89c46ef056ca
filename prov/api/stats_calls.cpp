#include "api/stats_calls.hpp"

#include "api/endpoint.hpp"

namespace srd::api {
namespace {

EndpointHandle& endpoint_at(fid_ep* handle) {
    return EndpointHandle::checked_from(&required(handle, "ep").fid, "an endpoint");
}

ssize_t read_stats(fid_ep* handle, fi_srd_stat* results, std::size_t count) {
    EndpointHandle& self = endpoint_at(handle);
    const std::span<const StatField> fields = stat_fields();
    if (count > 0) required(results, "stats");
    const auto worker = self.lock();
    for (std::size_t index = 0; index < std::min(count, fields.size()); ++index)
        results[index] = {fields[index].name, self.setup().core().stats().*fields[index].value};
    return std::ssize(fields);
}

rdm::Snapshot look_at(fid_ep* handle, std::size_t oldest) {
    EndpointHandle& self = endpoint_at(handle);
    const auto worker = self.lock();
    return self.setup().core().snapshot(oldest);
}

// The caller's entries are `size` bytes each, which may be more or less than ours.
template <class Entry>
void copy_out(const std::vector<Entry>& entries, Entry* results, std::size_t count, std::size_t size) {
    if (count == 0) return;
    if (size == 0) refuse(FI_EINVAL, "the size of an entry is 0");
    auto* const bytes = reinterpret_cast<std::byte*>(&required(results, "the array"));
    for (std::size_t index = 0; index < std::min(count, entries.size()); ++index) {
        std::memset(bytes + index * size, 0, size);
        std::memcpy(bytes + index * size, &entries[index], std::min(size, sizeof(Entry)));
    }
}

template <class Entry, std::vector<Entry> rdm::Snapshot::*list>
ssize_t read_list(fid_ep* handle, Entry* results, std::size_t count, std::size_t size) {
    const std::vector<Entry> entries = look_at(handle, 0).*list;
    copy_out(entries, results, count, size);
    return std::ssize(entries);
}

template <rdm::Snapshot::Oldest rdm::Snapshot::*list>
ssize_t read_oldest(fid_ep* handle, fi_srd_pending* results, std::size_t count, std::size_t size) {
    const rdm::Snapshot::Oldest oldest = look_at(handle, count).*list;
    copy_out(oldest.entries, results, count, size);
    return static_cast<ssize_t>(oldest.total);
}

}  // namespace

constinit fi_srd_ops_stats stats_ops{
    .size = sizeof(fi_srd_ops_stats),
    .read = guarded<read_stats>,
    .read_peers = guarded<read_list<fi_srd_peer, &rdm::Snapshot::peers>>,
    .read_errors = guarded<read_list<fi_srd_error_count, &rdm::Snapshot::errors>>,
    .read_pending = guarded<read_oldest<&rdm::Snapshot::pending>>,
    .read_unexpected = guarded<read_oldest<&rdm::Snapshot::unexpected>>,
};

}  // namespace srd::api
