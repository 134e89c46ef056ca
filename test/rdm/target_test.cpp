#include "rdm/target.hpp"

#include "rdm/rig.hpp"

namespace srd::rdm {
namespace {

struct TargetRig : ChannelRig {
    wire::Access access(Kind kind, std::uint64_t length, std::uint64_t offset = 0) {
        wire::Access head(kind, 0, next_number++);
        head.ranges.push_back({offset, length, key});
        return head;
    }
    void serve(const wire::Access& head, Bytes payload = {}) {
        const Packet bytes = encode(head, payload);
        const auto handler = head.kind == Kind::write  ? &Target::on_write
                             : head.kind == Kind::read ? &Target::on_read
                                                       : &Target::on_atomic;
        (target.*handler)(header_of(bytes), body_of(bytes));
    }
    // The request and the status of each.
    using Answers = std::vector<std::pair<std::uint32_t, Status>>;
    Answers answers() {
        target.send_owed_answer();
        Answers all;
        for (const Packet& sent : link.sent)
            all.emplace_back(body_as<wire::Answer>(sent).request, Status{header_of(sent).detail});
        return all;
    }

    Packet memory = Packet(4 * KiB);
    MemoryOwner owner;
    RegionTable regions;
    std::uint64_t key = regions.add({memory, 0, FI_REMOTE_READ | FI_REMOTE_WRITE, &owner}, 1);
    RegionLookup lookup{regions};
    Target target{lookup, transfers};
    std::uint32_t next_number = 0;
    const Packet word = counting(8);
};

TEST_CASE_METHOD(TargetRig, "successes share an answer, and each refusal has its own", "[rdm]") {
    for (const std::uint64_t offset : {0, 8, 4090, 16, 24}) serve(access(Kind::write, 8, offset), word);
    CHECK(answers() == Answers{{2, Status::remote_access}, {4, Status::ok}});
    CHECK(std::ranges::equal(Bytes(memory).subspan(24, 8), word));
    CHECK(memory[4091] == std::byte{});
}

TEST_CASE_METHOD(TargetRig, "a small read and a fetching atomic are answered with the bytes", "[rdm]") {
    serve(access(Kind::write, 8), word);
    wire::Access swap = access(Kind::atomic, 8);
    swap.flags = wire::fetching;
    swap.atomic = {FI_UINT64, FI_ATOMIC_WRITE};
    serve(swap, packet(std::uint64_t{42}));
    serve(access(Kind::read, 8));
    CHECK(answers() == Answers{{1, Status::ok}, {2, Status::ok}});
    CHECK(std::ranges::equal(Bytes(link.sent[0]).last(8), word));
    CHECK(std::ranges::equal(Bytes(link.sent[1]).last(8), packet(std::uint64_t{42})));
}

TEST_CASE_METHOD(TargetRig, "a region that was just used is not reached once it is removed", "[rdm]") {
    serve(access(Kind::write, 8), word);
    regions.remove(key);
    serve(access(Kind::write, 8, 8), word);
    CHECK(answers() == Answers{{1, Status::remote_access}});
    CHECK(memory[9] == std::byte{});
}

TEST_CASE_METHOD(TargetRig, "under the strict rule a peer that was not inserted moves no byte", "[rdm]") {
    settings.strict_ah = true;
    peer.index = FI_ADDR_NOTAVAIL;
    serve(access(Kind::write, 8), word);
    CHECK(answers() == Answers{{0, Status::unknown_peer}});
    CHECK(memory[1] == std::byte{});
}

TEST_CASE_METHOD(TargetRig, "a peer that only claims an inserted host and port is a stranger", "[rdm]") {
    const bool impostor = GENERATE(false, true);
    context.guards_regions = true;
    peer.address.qkey = Address::any_qkey;
    link.leads_elsewhere = impostor;
    serve(access(Kind::write, 8), word);
    CHECK(answers() == Answers{{0, impostor ? Status::unknown_peer : Status::ok}});
    CHECK(memory[1] == (impostor ? std::byte{} : word[1]));
}

TEST_CASE_METHOD(TargetRig, "a write in segments is answered at its end, and swallowed if its region goes",
                 "[rdm]") {
    const bool revoked = GENERATE(false, true);
    serve(access(Kind::write, 16), word);
    if (revoked) CHECK(table.revoke(owner));
    CHECK(answers().empty());
    CHECK(transfers.on_segment(word));
    CHECK(answers() == Answers{{0, revoked ? Status::remote_access : Status::ok}});
    CHECK(memory[9] == (revoked ? std::byte{} : word[1]));
    CHECK(transfers.empty());
}

}  // namespace
}  // namespace srd::rdm
