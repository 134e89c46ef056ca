#include "simulation/scenarios.hpp"

#include <malloc.h>

#include "base/text.hpp"
#include "simulation/testbed.hpp"

namespace srd::test {
namespace {

using Figures = std::vector<Figure>;
constexpr Figure::Bound at_least = Figure::Bound::at_least, at_most = Figure::Bound::at_most;

constexpr Duration warm_up = 3ms;
constexpr std::size_t marking_threshold = 128 * KiB;

double in_ms(Duration time) { return std::chrono::duration<double, std::milli>(time).count(); }
double ratio(auto part, auto whole) { return static_cast<double>(part) / static_cast<double>(whole); }

double jain_index(const std::vector<std::uint64_t>& shares) {
    double sum = 0, squares = 0;
    for (const std::uint64_t share : shares) {
        sum += static_cast<double>(share);
        squares += static_cast<double>(share) * static_cast<double>(share);
    }
    return sum * sum / (squares * static_cast<double>(shares.size()));
}

std::vector<std::uint64_t> shares_of(const Testbed& bed, std::size_t senders) {
    std::vector<std::uint64_t> shares(senders);
    for (std::size_t number = 0; number < senders; ++number) shares[number] = bed.received_from(number);
    return shares;
}

Simulation::Route& busiest_route(Testbed& bed) {
    return *std::max_element(
        bed.network.routes.begin(), bed.network.routes.end(),
        [](const auto& one, const auto& other) { return one.offered_bytes < other.offered_bytes; });
}

// Watches for `time`, and says from when on each millisecond had 80% of the ideal throughput.
double recovery_ms(Testbed& bed, Duration time, std::size_t mtu = 0) {
    Duration recovered{};
    for (Duration passed = 1ms; passed <= time; passed += 1ms) {
        if (bed.throughput(1ms, mtu) < 0.8) recovered = passed;
    }
    return in_ms(recovered);
}

// All start at once, with no link yet. Fairness is that of the rates until the first has finished.
template <std::size_t mtu, std::size_t marking_bytes>
Figures incast(std::uint64_t seed) {
    constexpr std::size_t senders = 48, each = 8 * MiB;
    Testbed bed(seed, {senders, mtu});
    bed.network.conditions.marking_bytes = marking_bytes;
    const Time start = bed.network.now();
    bed.start_all(each);
    bed.network.run_until([&] { return bed.any_finished(); }, 1s);
    const double fairness = jain_index(shares_of(bed, senders));
    bed.network.run_until([&] { return bed.received() == senders * each; }, 1s);
    const Duration ideal = bed.ideal_time(senders * each, mtu);
    return {{"time over ideal", in_ms(bed.network.now() - start) / in_ms(ideal), at_most, 1.15},
            {"Jain's index", fairness, at_least, 0.95},
            {"share resent", ratio(bed.resends() * mtu, senders * each), at_most, 0.1}};
}

template <std::size_t marking_bytes>
Figures latecomer(std::uint64_t seed) {
    Testbed bed(seed, {.senders = 2});
    bed.network.conditions.marking_bytes = marking_bytes;
    bed.start(0);
    bed.network.run_for(warm_up);
    bed.start(1);
    bed.network.run_for(20ms);
    const auto before = shares_of(bed, 2);
    const double throughput = bed.throughput(20ms);
    return {
        {"throughput", throughput, at_least, 0.9},
        {"Jain's index after 20 ms",
         jain_index({bed.received_from(0) - before[0], bed.received_from(1) - before[1]}), at_least, 0.95}};
}

template <std::size_t mtu>
Figures dead_route(std::uint64_t seed) {
    Testbed bed(seed, {.mtu = mtu});
    bed.start_all();
    bed.network.run_for(warm_up);
    const double before = bed.throughput(1ms);
    busiest_route(bed).dead = true;
    return {{"throughput before", before, at_least, 0.9},
            {"ms until 80%", recovery_ms(bed, 25ms), at_most, 10}};
}

Figures slow_route(std::uint64_t seed) {
    Testbed bed(seed, {});
    bed.start_all();
    bed.network.run_for(warm_up);
    Simulation::Route& route = busiest_route(bed);
    const auto share_during = [&](Duration time) {
        const std::uint64_t offered = route.offered_bytes, received = bed.received();
        bed.network.run_for(time);
        return ratio(route.offered_bytes - offered, bed.received() - received);
    };
    const double usual = share_during(2ms);
    route.time_per_byte = 8ns;
    const double recovery = recovery_ms(bed, 20ms);
    const double while_slow = share_during(10ms);
    route.time_per_byte = {};
    bed.network.run_for(50ms);
    return {{"ms until 80%", recovery, at_most, 10},
            {"its share while slow", while_slow, at_most, 0.02},
            {"its share 50 ms after healing, over its usual one", share_during(2ms) / usual, at_least, 0.8}};
}

enum class Report : bool { silent, icmp };

template <std::size_t mtu, Report report, Family family>
Figures shrinking_mtu(std::uint64_t seed) {
    Figures figures;
    for (const bool under_way : {false, true}) {
        Testbed bed(seed, {.family = family});
        bed.start_all();
        if (under_way) bed.network.run_for(warm_up);
        for (Simulation::Route& route : bed.network.routes) {
            route.mtu = mtu;
            route.reports_mtu = report == Report::icmp;
        }
        figures.push_back({concat("ms until 80%, ", under_way ? "in mid-transfer" : "from the start"),
                           recovery_ms(bed, 15ms, mtu), at_most, 10});
    }
    return figures;
}

// The port could hold 2.7 ms of data, and neither marks nor drops before that.
Figures deep_buffer(std::uint64_t seed) {
    Testbed bed(seed, {.senders = 8});
    bed.network.conditions.queue_bytes = 32 * MiB;
    bed.start_all();
    bed.network.run_for(10ms);
    constexpr int samples = 100;
    double throughput = 0, queueing = 0;
    for (int sample = 0; sample < samples; ++sample) {
        throughput += bed.throughput(100us) / samples;
        queueing += in_ms(bed.queueing()) / samples;
    }
    return {{"throughput", throughput, at_least, 0.9}, {"mean ms in the queue", queueing, at_most, 0.5}};
}

// A round trip of 20 ms at 10 Gb/s holds 25 MB, and the switch a sixth of that. Messages that are sent
// unasked fill it only if their credit grows.
template <std::size_t message_size>
Figures long_path(std::uint64_t seed) {
    constexpr std::size_t under_way = 80 * MiB / message_size;
    Testbed bed(seed, {.message_size = message_size, .sends = under_way, .receives = under_way});
    bed.network.conditions = {.delay = 10ms,
                              .time_per_byte = Simulation::Picoseconds(800),
                              .queue_bytes = 4 * MiB,
                              .socket_bytes = 64 * MiB};
    bed.start_all();
    bed.network.run_for(400ms);
    return {{"throughput after 20 round trips", bed.throughput(200ms), at_least, 0.8}};
}

Figures random_loss(std::uint64_t seed) {
    Testbed bed(seed, {});
    bed.network.conditions.loss = 0.01;
    bed.start_all();
    bed.network.run_for(warm_up);
    return {{"throughput", bed.throughput(20ms), at_least, 0.8}};
}

std::size_t heap_in_use() {
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

// The hub answers a message from each peer, twice. Its size is what the heap gets back when it goes.
std::size_t size_of_hub(std::uint64_t seed, std::uint64_t count) {
    Simulation network(seed);
    network.conditions = {.delay = 10us, .time_per_byte = Simulation::Picoseconds(80)};
    const auto send = [](SimulatedHost& from, fi_addr_t to, std::uint64_t tag) {
        if (!from.endpoint.send({.kind = FI_TAGGED | FI_SEND, .flags = FI_INJECT, .peer = to, .tag = tag}))
            throw Objection("a send was refused");
    };
    const auto receive = [](SimulatedHost& at) {
        at.endpoint.receive({.kind = FI_TAGGED | FI_RECV, .flags = FI_COMPLETION, .ignore = UINT64_MAX});
    };

    auto hub = std::make_unique<SimulatedHost>(network, host_address(count), 1500);
    hub->on_completion = [&](const rdm::Completion& completion, const rdm::Failure& failure) {
        if (failure.error != 0) throw Objection("the hub lost a peer");
        send(*hub, completion.source, completion.entry.tag);
        receive(*hub);
    };
    receive(*hub);
    std::uint64_t answers = 0;
    std::deque<SimulatedHost> peers;
    for (std::uint64_t number = 0; number < count; ++number) {
        SimulatedHost& peer = peers.emplace_back(network, host_address(number), 1500);
        peer.addresses.insert(hub->endpoint.address());
        hub->addresses.insert(peer.endpoint.address());
        peer.on_completion = [&answers, number](const rdm::Completion& completion,
                                                const rdm::Failure& failure) {
            answers += failure.error == 0 && completion.entry.tag == number;
        };
    }
    for (int round = 0; round < 2; ++round) {
        for (std::uint64_t number = 0; number < count; ++number) {
            receive(peers[number]);
            send(peers[number], 0, number);
            peers[number].wake();
            network.run_for(1us);
        }
        if (!network.run_until([&] { return network.quiet(); }, 1min))
            throw Objection("the hub is never idle");
    }
    const std::size_t with_hub = heap_in_use();
    hub.reset();
    if (heap_in_use() >= with_hub) throw Objection("this allocator does not tell how much is in use");
    if (answers != 2 * count) throw Objection("not every peer got its answers");
    return with_hub - heap_in_use();
}

// A hub with few peers shows what does not grow with their number: mostly spare send buffers.
Figures many_peers(std::uint64_t seed) {
    constexpr std::uint64_t few = 100, many = 10'000;
    const std::size_t small = size_of_hub(seed, few), large = size_of_hub(seed, many);
    return {{"bytes for each further idle peer", ratio(large - small, many - few), at_most, KiB},
            {"MiB with 100 peers", ratio(small, MiB), at_most, 2}};
}

constexpr Scenario all_scenarios[] = {
    {"incast-ecn-1500", incast<1500, marking_threshold>},
    {"incast-ecn-9000", incast<9000, marking_threshold>},
    {"incast-drop-1500", incast<1500, SIZE_MAX>},
    {"incast-drop-9000", incast<9000, SIZE_MAX>},
    {"latecomer-ecn", latecomer<marking_threshold>},
    {"latecomer-drop", latecomer<SIZE_MAX>},
    {"dead-route-1500", dead_route<1500>},
    {"dead-route-9000", dead_route<9000>},
    {"slow-route", slow_route},
    {"mtu-reported-1500", shrinking_mtu<1500, Report::icmp, Family::ipv4>},
    {"mtu-black-hole-1500", shrinking_mtu<1500, Report::silent, Family::ipv4>},
    {"mtu-black-hole-1280", shrinking_mtu<1280, Report::silent, Family::ipv6>},
    {"deep-buffer", deep_buffer},
    {"long-path", long_path<2 * MiB>},
    {"long-path-eager", long_path<64 * KiB>},
    {"random-loss", random_loss},
    {"many-peers", many_peers},
};

}  // namespace

std::span<const Scenario> scenarios() { return all_scenarios; }

}  // namespace srd::test
