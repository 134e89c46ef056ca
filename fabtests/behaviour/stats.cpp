// FI_SRD_STATS_OPS: peers, errors and what is pending.
#include "harness/harness.hpp"

using namespace behaviour;

namespace {

const fi_srd_ops_stats& stats_ops_of(const Node& node) {
    void* table = nullptr;
    OK(fi_open_ops(node.ep.id(), FI_SRD_STATS_OPS, 0, &table, nullptr));
    return *static_cast<fi_srd_ops_stats*>(table);
}

template <class Entry>
std::vector<Entry> listed(const Node& node,
                          ssize_t (*fi_srd_ops_stats::*read)(fid_ep*, Entry*, size_t, size_t)) {
    std::vector<Entry> entries(16);
    const ssize_t count = (stats_ops_of(node).*read)(node.ep, entries.data(), entries.size(), sizeof(Entry));
    OK(count);
    entries.resize(count);
    return entries;
}

}  // namespace

TEST_CASE_METHOD(Pair, "pending operations are listed oldest first, until they end", "[stats]") {
    Buffer first(10), second(20), large(4 * MiB), room(4 * MiB);
    deliver(a, to_b, b);
    b.receive(first, 7, to_a);
    b.receive(second, 8);
    a.send(large, to_b, 9);
    until([&] { return !listed(b, &fi_srd_ops_stats::read_unexpected).empty(); });

    const auto receives = listed(b, &fi_srd_ops_stats::read_pending);
    REQUIRE(receives.size() == 2);
    CHECK(receives[0].context == &first);
    CHECK(receives[0].flags == (FI_TAGGED | FI_RECV));
    CHECK(receives[0].addr == to_a);
    CHECK(contains(receives[0].address, a.host()));
    CHECK(receives[0].tag == 7);
    CHECK(receives[0].length == 10);
    CHECK(receives[0].waits_for == FI_SRD_WAIT_MESSAGE);
    CHECK(receives[1].addr == FI_ADDR_NOTAVAIL);
    CHECK(listed(b, &fi_srd_ops_stats::read_unexpected).at(0).tag == 9);
    CHECK(listed(a, &fi_srd_ops_stats::read_pending).at(0).waits_for == FI_SRD_WAIT_RECEIVE);
    CHECK(listed(a, &fi_srd_ops_stats::read_peers).at(0).pending == 1);
    CHECK(listed(b, &fi_srd_ops_stats::read_peers).at(0).unexpected == 1);

    // Later traffic does not make them young again, and a successor does not inherit an age.
    OK(fi_cancel(b.ep.id(), &second));
    b.result(&second);
    b.receive(room, 9);
    b.done(&room);
    a.done(&large);
    b.receive(second, 8);
    const auto later = listed(b, &fi_srd_ops_stats::read_pending);
    REQUIRE(later.size() == 2);
    CHECK(later[0].age_ns > receives[0].age_ns);
    CHECK(later[1].age_ns < later[0].age_ns - receives[0].age_ns);
    CHECK(listed(a, &fi_srd_ops_stats::read_pending).empty());
    CHECK(listed(b, &fi_srd_ops_stats::read_unexpected).empty());

    OK(fi_av_remove(b.av, &to_a, 1, 0));
    CHECK(listed(b, &fi_srd_ops_stats::read_pending).at(0).addr == to_a);
}

TEST_CASE_METHOD(Pair, "errors are counted by status, and peers have their figures", "[stats]") {
    Buffer bytes(8), cramped(1);
    for (int count = 0; count < 2; ++count) {
        a.read(bytes, {to_b, 0, 1});
        CHECK(a.result(&bytes) == access_refused);
    }
    a.receive(cramped);
    b.send(bytes, to_a);
    a.result(&cramped);

    const auto errors = listed(a, &fi_srd_ops_stats::read_errors);
    REQUIRE(errors.size() == 2);
    CHECK((errors[0].err == FI_ETRUNC && errors[0].status == 0 && errors[0].count == 1));
    CHECK((errors[1].err == FI_EINVAL && errors[1].status == FI_SRD_STATUS_REMOTE_ACCESS &&
           errors[1].count == 2));

    const auto peers = listed(a, &fi_srd_ops_stats::read_peers);
    REQUIRE(peers.size() == 1);
    CHECK(peers[0].addr == to_b);
    CHECK(std::string(peers[0].device) == (over_shm() ? "shm" : over_efa() ? "efa" : "udp"));
    if (!over_shm() && !over_efa()) CHECK(peers[0].packets_sent >= 2);
}

TEST_CASE("entries have the size that the caller gives", "[stats][bad input]") {
    Node node;
    Buffer first(1), second(1);
    node.receive(first);
    node.receive(second);
    const auto read = stats_ops_of(node).read_pending;

    std::array<void*, 3> older{nullptr, nullptr, &node};
    CHECK(read(node.ep, reinterpret_cast<fi_srd_pending*>(older.data()), 2, sizeof(void*)) == 2);
    CHECK(older == std::array<void*, 3>{&first, &second, &node});

    struct {
        fi_srd_pending known;
        uint64_t added = 1;
    } newer[2];
    CHECK(read(node.ep, &newer[0].known, 1, sizeof newer[0]) == 2);
    CHECK((newer[0].known.context == &first && newer[0].added == 0 && newer[1].added == 1));

    CHECK(read(node.ep, nullptr, 0, 0) == 2);
    CHECK(read(node.ep, nullptr, 1, sizeof(fi_srd_pending)) == -FI_EINVAL);
    CHECK(read(node.ep, &newer[0].known, 1, 0) == -FI_EINVAL);
    CHECK(read(nullptr, nullptr, 0, 0) == -FI_EINVAL);
}
