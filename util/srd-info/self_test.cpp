#include "self_test.hpp"

#include <sys/utsname.h>

#include <fstream>
#include <thread>

#include "loopback.hpp"

namespace srd::info {
namespace {

using efa::DeviceInfo;
using efa::Work;

constexpr Duration time_for_all = 50s;
constexpr std::size_t region_size = 128 * KiB;  // a write's length then has two halves

void expect_status(Status status, Status wanted) {
    expect(status == wanted, "status ", static_cast<int>(status), " (", describe(status).name,
           ") in place of ", static_cast<int>(wanted));
}

void expect_counting(Bytes bytes, std::size_t size) {
    expect(bytes.size() == size, bytes.size(), " bytes arrived in place of ", size);
    for (std::size_t at = 0; at < size; ++at)
        expect(bytes[at] == Port::counting(at), "byte ", at, " is wrong");
}

// Each assumption gets a fresh one.
struct Trial {
    Trial(const DeviceInfo& info, bool datagrams) : from(info, datagrams), to(info, datagrams) {
        const MutableBytes ours = local.bytes(), theirs = remote.bytes();
        for (std::size_t at = 0; at < region_size; ++at) ours[at] = theirs[at] = Port::counting(at);
        owner.registration = from.device().domain().register_memory(ours, {.local_write = true});
        region = to.device().domain().register_memory(theirs, {.remote_read = true, .remote_write = true});
        window = {region->device_address(theirs.data()), region->remote_key};
    }

    void deliver(std::size_t size) {
        expect_status(from.post(qpn, size), Status::ok);
        expect_counting(to.receive().packet, size);
    }
    // The end that gets the bytes is cleared first.
    Status rdma(Direction direction, std::optional<std::uint32_t> immediate = std::nullopt,
                std::size_t size = region_size) {
        std::ranges::fill((direction == Direction::read ? local : remote).bytes().first(size), std::byte{});
        return copy(direction, immediate, size);
    }
    Status copy(Direction direction, std::optional<std::uint32_t> immediate, std::size_t size) {
        return from.post(qpn, 0, [&](Work& work) {
            work.rdma = {direction, {local.as<std::byte>(), size, &owner}, window, 0, {}, false, immediate};
            work.registration = owner.registration;
        });
    }
    void expect_refusal_of_read() {
        to.handle();
        expect_status(rdma(Direction::read), Status::remote_access);
    }

    Mapping local{region_size}, remote{region_size};
    Port from, to;
    std::uint16_t qpn = to.queues().qpn();
    MemoryOwner owner;
    SharedRegistration region;
    Window window;
};

// For what only an open queue pair tells.
struct Lacking {};

// Each write has a higher number in all its words, so a block's first is never behind its last.
void watch_blocks(Trial& trial) {
    if (!trial.to.queues().orders_blocks()) throw Lacking{};
    constexpr std::size_t words = ordered_block_size / sizeof(std::uint64_t);
    trial.to.handle();
    std::ranges::fill(trial.remote.bytes(), std::byte{});
    std::atomic<bool> overtaken = false;
    std::jthread watcher([&, block = trial.remote.as<std::uint64_t>()](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
            const std::uint64_t last = std::atomic_ref(block[words - 1]).load();
            if (std::atomic_ref(block[0]).load() < last) overtaken = true;
        }
    });
    const Time end = Clock::now() + 100ms;
    for (std::uint64_t round = 1; round == 1 || Clock::now() < end; ++round) {
        std::fill_n(trial.local.as<std::uint64_t>(), words, round);
        expect_status(trial.copy(Direction::write, std::nullopt, ordered_block_size), Status::ok);
    }
    expect(!overtaken, "the last word of a block was seen before its first");
}

struct Check {
    const char* name;
    const char* claim;
    void (*run)(Trial& trial);
    bool DeviceInfo::*needs = nullptr;
    bool datagrams = false;
};

const Check checks[] = {
    {"send", "Packets arrive whole, from inline ones to the largest",
     [](Trial& trial) {
         for (const std::size_t size : {std::size_t{1}, std::size_t{33}, trial.from.queues().packet_size()})
             trial.deliver(size);
     }},
    {"gather", "A send's second buffer follows its first",
     [](Trial& trial) {
         const auto gather = [&](Work& work) {
             work.payload = Slice::of(trial.local.bytes().subspan(40, 4 * KiB));
             work.registration = trial.owner.registration;
         };
         expect_status(trial.from.post(trial.qpn, 40, gather), Status::ok);
         expect_counting(trial.to.receive().packet, 40 + 4 * KiB);
     }},
    {"label", "A send's immediate arrives with it",
     [](Trial& trial) {
         // Its top bit says that the sixth word was left out.
         static const efa::Label label(0x81abcdefU);
         expect_status(trial.from.post(trial.qpn, 20, [](Work& work) { work.label = label; }), Status::ok);
         const Port::Arrival arrival = trial.to.receive();
         expect(arrival.details.link == label.link() && arrival.packet.size() == 24,
                "it has none, or another");
         expect_counting(Bytes(arrival.packet).first(20), 20);
     }},
    {"datagram", "A UD packet follows 40 bytes of header", [](Trial& trial) { trial.deliver(100); }, nullptr,
     true},
    {"source-gid", "A stranger's packet has its GID and queue pair",
     [](Trial& trial) {
         expect_status(trial.from.post(trial.qpn, 1), Status::ok);
         const efa::Received received = trial.to.receive().details;
         expect(received.source_qpn == trial.from.queues().qpn(), "it names queue pair ",
                received.source_qpn);
         expect(received.source_gid == trial.from.device().info().address.gid, "it has no GID, or another");
     },
     &DeviceInfo::reports_source_gid},
    {"source-handle", "A peer's packet soon has the number of our address handle",
     [](Trial& trial) {
         const std::uint16_t number = trial.to.handle().number();
         for (int tries = 0; tries < 20; ++tries, pause_for(10ms)) {
             expect_status(trial.from.post(trial.qpn, 1), Status::ok);
             if (trial.to.receive().details.source_handle == number) return;
         }
         expect(false, "none of 20 packets had it, over 0.2 s");
     }},
    {"wake-up", "A sleeper wakes for a packet",
     [](Trial& trial) {
         const Time limit = Clock::now() + Port::patience, wanted = trial.to.queues().arm();
         expect_status(trial.from.post(trial.qpn, 1), Status::ok);
         wait_readable(trial.to.queues().descriptor(), std::min(limit, wanted));
         expect(Clock::now() < limit, "no interrupt came");
     }},
    {"wrong-qkey", "A packet with another qkey ends with status 9",
     [](Trial& trial) {
         expect_status(trial.from.post(trial.qpn, 1, [](Work& work) { ++work.qkey; }),
                       Status::no_destination);
     }},
    {"gone", "A packet for a queue pair that has gone ends with status 9",
     [](Trial& trial) {
         trial.to.destroy_queue_pair();
         expect_status(trial.from.post(trial.qpn, 1), Status::no_destination);
     }},
    {"not-ready", "A packet that finds no receive ends with status 10",
     [](Trial& trial) {
         Status status = Status::ok;
         for (std::size_t sent = 0; status == Status::ok && sent <= trial.to.queues().receives_posted();
              ++sent)
             status = trial.from.post(trial.qpn, 1);
         expect_status(status, Status::receiver_not_ready);
     },
     &DeviceInfo::limits_rnr_retries},
    {"survival", "A queue pair outlives a request that its peer refused",
     [](Trial& trial) {
         trial.from.post(trial.qpn, 1, [](Work& work) { ++work.qkey; });
         trial.deliver(1);
     }},
    {"read", "RDMA reads a region at the addresses that we chose for it",
     [](Trial& trial) {
         trial.to.handle();
         expect_status(trial.rdma(Direction::read), Status::ok);
         expect_counting(trial.local.bytes(), region_size);
     },
     &DeviceInfo::rdma_read},
    {"handle-rule", "RDMA ends with status 14 unless the target's protection domain has an address handle",
     [](Trial& trial) { expect_status(trial.rdma(Direction::read), Status::unknown_peer); },
     &DeviceInfo::rdma_read},
    {"range", "RDMA past a region's end ends with status 7",
     [](Trial& trial) {
         ++trial.window.address;
         trial.expect_refusal_of_read();
     },
     &DeviceInfo::rdma_read},
    {"long-addresses", "So does RDMA whose address differs only in a high bit",
     [](Trial& trial) {
         trial.window.address ^= 1ULL << 56;
         trial.expect_refusal_of_read();
     },
     &DeviceInfo::rdma_read},
    {"closed-region", "So does RDMA on a region that has been closed",
     [](Trial& trial) {
         trial.region.reset();
         trial.expect_refusal_of_read();
     },
     &DeviceInfo::rdma_read},
    {"write", "A write's bytes have landed when its immediate arrives, with their length",
     [](Trial& trial) {
         trial.to.handle();
         expect_status(trial.rdma(Direction::write, 0x89abcdef), Status::ok);
         const Immediate immediate = trial.to.receive().details.immediate.value_or(Immediate{});
         expect(immediate.data == 0x89abcdef, "the immediate is ", immediate.data);
         expect_counting(trial.remote.bytes().first(std::min(immediate.length, region_size)), region_size);
     },
     &DeviceInfo::rdma_write},
    {"unsolicited", "Writes with data take no receive, and their completions precede a later packet's",
     [](Trial& trial) {
         trial.to.handle();
         const std::size_t count = trial.to.queues().receives_posted() + 1;
         for (std::uint32_t data = 0; data < count; ++data)
             expect_status(trial.rdma(Direction::write, data, 8), Status::ok);
         expect_status(trial.from.post(trial.qpn, 1), Status::ok);
         for (std::size_t seen = 0; seen < count; ++seen)
             expect(trial.to.receive().details.unsolicited, "only ", seen, " of ", count, " came first");
     },
     &DeviceInfo::unsolicited_writes},
    {"ordered-blocks", "Each aligned 128 bytes of a write land in ascending order", watch_blocks,
     &DeviceInfo::rdma_write},
};

Assumption try_out(const Check& check, const DeviceInfo& device, Time deadline) {
    using enum Assumption::Verdict;
    if (Clock::now() >= deadline) return {check.name, check.claim, untried, "time ran out"};
    try {
        if (check.needs && !(device.*check.needs)) throw Lacking{};
        Trial trial(device, check.datagrams);
        check.run(trial);
        return {check.name, check.claim, holds};
    } catch (const Lacking&) {
        return {check.name, check.claim, untried, "the device lacks that"};
    } catch (const std::exception& surprise) {
        return {check.name, check.claim, broken, surprise.what()};
    }
}

}  // namespace

SelfTest run_self_test() {
    const Time deadline = Clock::now() + time_for_all;
    utsname system{};
    ::uname(&system);
    SelfTest test{concat(system.release, ' ', system.machine)};
    std::getline(std::ifstream("/sys/devices/virtual/dmi/id/product_name"), test.instance_type);
    for (const DeviceInfo& device : efa::list_devices()) {
        DeviceTest& result = test.devices.emplace_back(DeviceTest{device});
        for (const Check& check : checks) result.assumptions.push_back(try_out(check, device, deadline));
    }
    return test;
}

}  // namespace srd::info
