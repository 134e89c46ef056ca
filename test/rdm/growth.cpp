// Each call of the protocol, among few and among ten times as many peers, receives or operations.
// `count-growth` runs this under callgrind. Every round prints its name, and the number of calls that it
// made.
#include <cstdio>

#include "rdm/host.hpp"

// Callgrind finds it by name.
extern "C" [[gnu::noinline]] void counted_calls(const std::function<void()>& calls) { calls(); }

namespace srd::rdm {
namespace {

struct GrowthRig : Crowd {
    explicit GrowthRig(std::size_t count) : Crowd(count), regions(count) {}

    // In the opposite order to that in which they were set up.
    void measure(const char* name, const std::function<void(std::size_t)>& call) {
        counted_calls([&] {
            for (std::size_t number = links.size(); number-- > 0;) call(number);
        });
        std::printf("round %s %zu\n", name, links.size());
    }
    void for_all(const std::function<void(std::size_t)>& call) const {
        for (std::size_t number = 0; number < links.size(); ++number) call(number);
    }

    Request request(std::uint64_t kind, std::size_t number, const MemoryOwner* region = nullptr) {
        Request made{
            .kind = FI_TAGGED | kind, .flags = FI_COMPLETION, .peer = number, .context = &links[number]};
        made.buffers.add({buffer.data(), buffer.size(), region});
        return made;
    }
    void receive(std::size_t number, fi_addr_t peer, std::uint64_t tag, std::uint64_t ignore = 0,
                 std::uint64_t flags = 0) {
        Request posted = request(FI_RECV, number);
        std::tie(posted.peer, posted.tag, posted.ignore) = std::tie(peer, tag, ignore);
        posted.flags |= flags;
        host.endpoint.receive(posted);
    }
    void send(std::size_t number, const MemoryOwner* region = nullptr) {
        REQUIRE(host.endpoint.send(request(FI_SEND, number, region)));
    }

    Packet buffer = Packet(128 * KiB);
    std::vector<MemoryOwner> regions;
};

TEST_CASE("what the calls cost among many", "[growth]") {
    const std::size_t count = GENERATE(100, 1000);
    GrowthRig rig(count);
    Endpoint& endpoint = rig.host.endpoint;
    constexpr std::uint64_t mask = 1ULL << 63;
    std::size_t entries = count;

    SECTION("many senders on one tag") {
        rig.for_all([&](std::size_t peer) { rig.receive(peer, peer, 7); });
        rig.measure("match-by-source", [&](std::size_t peer) { rig.arrive(peer, 7); });
        rig.for_all([&](std::size_t peer) { rig.arrive(peer, 7); });
        rig.measure("find-by-source", [&](std::size_t peer) { rig.receive(peer, peer, 7); });
        entries *= 2;
    }
    SECTION("masked tags") {
        rig.for_all([&](std::size_t tag) { rig.receive(tag, tag % 2 ? 0 : FI_ADDR_UNSPEC, tag, mask); });
        rig.measure("match-masked", [&](std::size_t tag) { rig.arrive(0, tag); });
        rig.for_all([&](std::size_t tag) { rig.arrive(0, tag); });
        rig.measure("find-masked",
                    [&](std::size_t tag) { rig.receive(tag, tag % 2 ? 0 : FI_ADDR_UNSPEC, tag, mask); });
        entries *= 2;
    }
    SECTION("claims") {
        rig.for_all([&](std::size_t tag) {
            rig.arrive(0, tag);
            rig.receive(tag, FI_ADDR_UNSPEC, tag, 0, FI_PEEK | FI_CLAIM);
        });
        rig.measure("claim", [&](std::size_t tag) { rig.receive(tag, FI_ADDR_UNSPEC, tag, 0, FI_CLAIM); });
        entries *= 2;
    }
    SECTION("senders that are throttled") {
        rig.host.settings.unexpected_bytes = 0;
        rig.for_all([&](std::size_t peer) { rig.arrive(peer, peer, Bytes(rig.buffer).first(100)); });
        rig.measure("find-throttled", [&](std::size_t peer) { rig.receive(peer, peer, peer); });
    }
    SECTION("cancelling") {
        const auto cancel = [&](std::size_t number) { endpoint.cancel(&rig.links[number]); };
        rig.for_all([&](std::size_t tag) { rig.receive(tag, FI_ADDR_UNSPEC, tag); });
        rig.measure("cancel-receive", cancel);
        rig.for_all([&](std::size_t peer) {
            rig.links[peer].full = true;
            rig.send(peer);
        });
        rig.measure("cancel-send", cancel);
        entries *= 2;
    }
    SECTION("closing regions") {
        const MemoryOwner unused;
        rig.for_all([&](std::size_t peer) {
            endpoint.receive(rig.request(FI_RECV, peer, &rig.regions[peer]));
            rig.send(peer, &rig.regions[peer]);
        });
        rig.measure("close-unused-region", [&](std::size_t) { std::ignore = endpoint.revoke(unused); });
        rig.measure("close-used-region",
                    [&](std::size_t peer) { std::ignore = endpoint.revoke(rig.regions[peer]); });
        entries *= 2;
    }
    SECTION("peers that die") {
        std::vector<FakeLink> second_links(count);
        rig.for_all([&](std::size_t peer) {
            rig.events->on_accept(second_links[peer], Crowd::address_of(peer));
            rig.receive(peer, peer, 7);
        });
        rig.measure("peer-dies", [&](std::size_t peer) {
            for (FakeLink* link : {&rig.links[peer], &second_links[peer]})
                rig.events->on_failure(*link, Status::no_destination);
        });
    }
    SECTION("addresses") {
        rig.for_all([&](std::size_t peer) { rig.receive(peer, peer, 7); });
        endpoint.tick();
        rig.measure("remove-and-insert", [&](std::size_t peer) {
            rig.host.addresses.remove(peer);
            rig.host.addresses.insert(Crowd::address_of(peer));
        });
        entries = 0;
    }
    CHECK(rig.host.queue.size() == entries);
}

}  // namespace
}  // namespace srd::rdm
