// Two real endpoints work on each other while the fuzzer spoils the packets between them. One of them also
// has transfers outstanding with a third, which must not notice. The device is a mock, which has RDMA and
// reorders, or else real shared memory, on which the protocol has paths of its own.
//
// Every buffer and region is an allocation of its own, and is freed as soon as it is handed back. So
// AddressSanitizer sees a byte touched outside it, or too late.
#include <rdma/fi_domain.h>

#include "device/shm/queue_pair.hpp"
#include "fuzz/mock_device.hpp"
#include "rdm/endpoint.hpp"

namespace srd::fuzz {
namespace {

constexpr std::size_t beyond_eager = rdm::wire::usual_eager_size + 1000;
constexpr std::byte filler{0x5a};
enum Qpn : std::uint16_t { first = 1, second, bystander };

// Keys that a peer can guess.
enum RegionKey : std::uint64_t { read_only_key, large_key, small_key, key_count };

// A loop would be instrumented byte by byte.
bool is_all(Bytes bytes, std::byte value) {
    return bytes.empty() ||
           (bytes[0] == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

struct Registered {
    Packet memory;
    MemoryOwner owner;
};

struct Posted {
    Packet buffer;
    bool receives_many = false;
    bool must_succeed = false;
};

// Stands between a device and its endpoint.
struct Tap final : LinkEvents {
    enum class Plan { pass, spoil, add_replay, add_spoiled_replay };

    explicit Tap(Meddler& meddler) : meddler(meddler) {}

    bool on_packet(Link& link, Bytes bytes) override {
        Packet packet(bytes.begin(), bytes.end());
        if (packet.size() < 2000) meddler.overhear(packet);  // even the bystander's ids
        const Address& peer = link.abilities().lossy ? static_cast<MockLink&>(link).peer
                                                     : static_cast<rdm::Session*>(link.owner)->peer().address;
        const bool exempt = peer.qpn == bystander;
        const Plan now = exempt || packets_to_pass-- > 0 ? Plan::pass : std::exchange(plan, Plan::pass);
        meddled |= now != Plan::pass;
        if (now >= Plan::add_replay) endpoint->on_packet(link, std::exchange(packet, meddler.replay()));
        if (now == Plan::spoil || now == Plan::add_spoiled_replay) meddler.spoil(packet, 1);
        // A pull says where to write in its sender's own memory, and here that is the fuzzer's.
        const bool pull = Input(packet).any<rdm::wire::Kind>() == rdm::wire::Kind::pull;
        if (now == Plan::pass || !pull || dynamic_cast<MockLink*>(&link)) endpoint->on_packet(link, packet);
        return true;
    }
    bool on_accept(Link& link, const Address& peer) override { return endpoint->on_accept(link, peer); }
    void on_advance(Link& link) override { endpoint->on_advance(link); }
    void on_rdma_done(Link& link, PoolId token, Status status) override {
        endpoint->on_rdma_done(link, token, status);
    }
    bool on_immediate(Link&, const Immediate&) override { return true; }
    void on_failure(Link& link, Status status) override { endpoint->on_failure(link, status); }

    Meddler& meddler;
    LinkEvents* endpoint = nullptr;
    Plan plan = Plan::pass;
    long packets_to_pass = 0;
    bool meddled = false;
};

class ProtocolHost {
public:
    // With no fabric, it is on shared memory.
    ProtocolHost(MockFabric* fabric, const Settings& settings, Meddler& meddler, Qpn qpn)
        : tap(meddler),
          endpoint(settings, regions_, alarm_, {[&](const QueuePairContext& context) {
                       tap.endpoint = &context.events;
                       if (fabric) return QueuePairs(std::make_unique<MockQueuePair>(tap, *fabric, qpn));
                       return QueuePairs(std::make_unique<shm::ShmQueuePair>(
                           QueuePairContext{tap, context.settings, context.stats, context.activity},
                           private_address(qpn)));
                   }}) {
        endpoint.start({.addresses = &addresses_, .transmit_queue = &queue_, .receive_queue = &queue_});
        endpoint.defer_to(deferred_);
        if (qpn == bystander) return;
        for (const RegionKey key : {read_only_key, large_key, small_key}) {
            Registered& region = registered_[key];
            region.memory.assign(key == large_key ? beyond_eager : 2000, filler);
            const std::uint64_t access = FI_REMOTE_READ | (key == read_only_key ? 0 : FI_REMOTE_WRITE);
            regions_.add({region.memory, 0, access, &region.owner}, key);
        }
    }

    rdm::RemoteRequest prepare(std::uint64_t kind, Qpn peer, std::size_t size) {
        Posted& posted = posted_[++last_context_];
        posted.buffer.assign(size, kind & FI_RECV ? std::byte{} : ~filler);
        rdm::RemoteRequest request;
        request.kind = kind;
        request.flags = FI_COMPLETION;
        request.peer = addresses_.insert(private_address(peer));
        request.context = reinterpret_cast<void*>(last_context_);
        request.buffers = {posted.buffer.data(), size};
        return request;
    }

    void post(const rdm::RemoteRequest& request, bool must_succeed = false) {
        Posted& posted = posted_.at(last_context_);
        posted.receives_many = request.flags & FI_MULTI_RECV;
        posted.must_succeed = must_succeed;
        endpoint.post_unattended(request);
        if (request.flags & FI_INJECT) posted.buffer = Packet();
        reap();
    }

    bool poll() {
        for (const Deferred::Job& job : deferred_.take()) job();
        const bool worked = endpoint.poll(QueuePair::Depth::thorough);
        reap();
        return worked;
    }

    void cancel(std::uintptr_t age) {
        if (age >= last_context_ || !posted_.contains(last_context_ - age) ||
            posted_[last_context_ - age].must_succeed)
            return;
        endpoint.cancel(reinterpret_cast<void*>(last_context_ - age));
        reap();
    }

    void close_large_region() {
        Registered& region = registered_[large_key];
        if (region.memory.empty()) return;
        regions_.remove(large_key);
        while (!endpoint.revoke(region.owner)) poll();
        region.memory = Packet();
        reap();
    }

    // For when no link is left that could end anything.
    void check_all_ended() {
        for (std::uintptr_t age = 0; age < last_context_; ++age) cancel(age);
        check(posted_.empty(), "every operation completes");
        check(is_all(registered_[read_only_key].memory, filler), "a read-only region does not change");
    }

private:
    void reap() {
        while (!queue_.empty()) {
            const rdm::Completion completion = queue_.front();
            if (completion.failed())
                queue_.pop_failure();
            else
                queue_.pop();
            if (!completion.entry.op_context) continue;  // a peer's remote CQ data
            const auto found = posted_.find(reinterpret_cast<std::uintptr_t>(completion.entry.op_context));
            check(found != posted_.end(), "an operation completes only once");
            const Posted& posted = found->second;
            if (posted.must_succeed)
                check(!completion.failed() && is_all(posted.buffer, ~filler),
                      "another peer's transfers are undisturbed");
            if (!posted.receives_many || (completion.entry.flags & FI_MULTI_RECV)) posted_.erase(found);
        }
    }

    std::array<Registered, key_count> registered_;
    std::map<std::uintptr_t, Posted> posted_;
    std::uintptr_t last_context_ = 0;
    RegionTable regions_;
    Alarm alarm_;
    Deferred deferred_;
    rdm::AddressTable addresses_;
    rdm::Waiter waiter_{false};
    rdm::CompletionQueue queue_{waiter_};

public:
    Tap tap;
    rdm::Endpoint endpoint;
};

class ProtocolRun {
public:
    explicit ProtocolRun(Input& input) : input_(input) {}

    void run() {
        const bool datagrams = fabric_.traits.abilities.lossy;
        const std::size_t size = datagrams ? 100 : beyond_eager;
        hosts_[0].post(hosts_[0].prepare(FI_MSG | FI_SEND, bystander, size), true);
        hosts_[0].post(hosts_[0].prepare(FI_MSG | FI_RECV, bystander, 1000), true);

        for (int step = 0; step < 200 && !input_.empty(); ++step) take_step();

        hosts_[2].post(hosts_[2].prepare(FI_MSG | FI_RECV, first, size), true);
        hosts_[2].post(hosts_[2].prepare(FI_MSG | FI_SEND, first, 1000), true);
        settle();
        for (ProtocolHost& host : hosts_)
            check(hosts_[0].tap.meddled || hosts_[1].tap.meddled ||
                      host.endpoint.stats().protocol_violations == 0,
                  "a correct peer is not accused");
        hosts_[1].endpoint.say_goodbye();
        settle();
        for (ProtocolHost& host : hosts_) host.check_all_ended();
    }

private:
    MockFabric choose_fabric() {
        const auto bits = input_.any<std::uint8_t>();
        const bool datagrams = bits >= 0xf0 && !on_shared_memory_, reads = !datagrams && (bits & 1);
        const auto more = input_.any<std::uint8_t>();
        return {{.abilities = {.packet_size = bits & 2 ? guaranteed_packet_size : 8 * KiB,
                               .rdma_read = reads,
                               .rdma_write = reads && (bits & 4),
                               .rdma_size = 32 * KiB,

                               .lossy = datagrams},
                 .capacity = bits & 32 ? 2U : 64U,
                 .handover = !datagrams && (bits & 16) ? Handover::done : Handover::staged,
                 .borrows = (more & 1) != 0,
                 .slow_to_let_go = (more & 2) != 0,
                 .pins = (more & 4) != 0}};
    }

    Settings choose_settings() {
        Settings settings;
        settings.single_copy = !input_.flag();
        settings.strict_ah = input_.below(8) == 7;
        settings.timeout = 60s;  // more ticks than a run has steps
        return settings;
    }

    void take_step() {
        const std::size_t choice = input_.below(32);
        ProtocolHost& host = hosts_[choice % 2];
        const Qpn self = choice % 2 == 0 ? first : second, peer = self == first ? second : first;
        switch (choice / 2) {
        case 0: return send(host, peer);
        case 1: return receive(host, peer);
        case 2: return transfer(host, peer);
        case 3: return atomic(host, peer);
        case 4: return host.cancel(input_.below(8));
        case 5: return input_.below(4) == 0 ? host.close_large_region() : host.endpoint.tick();
        case 6: return void(host.poll());
        case 7: return void(exchange());
        default: return move_packet(self, peer, choice / 2 - 8);
        }
    }

    std::uint64_t choose_message_kind() {
        return input_.flag() || fabric_.traits.abilities.lossy ? FI_MSG : FI_TAGGED;
    }

    std::size_t choose_size() {
        if (fabric_.traits.abilities.lossy) return input_.below(256);
        return input_.one_of<std::size_t>({8, 0, 33, 1024, 2000, 9000, beyond_eager});
    }

    std::uint64_t choose_flags(std::size_t size) {
        return input_.one_of<std::uint64_t>({0, FI_REMOTE_CQ_DATA, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE,
                                             FI_FENCE, FI_MORE, size <= 1024 ? FI_INJECT : 0});
    }

    void send(ProtocolHost& host, Qpn peer) {
        auto request = host.prepare(FI_SEND | choose_message_kind(), peer, choose_size());
        request.flags |= input_.below(8) == 7 ? FI_MATCH_COMPLETE : choose_flags(request.buffers.size());
        host.post(request);
    }

    void receive(ProtocolHost& host, Qpn peer) {
        auto request = host.prepare(FI_RECV | choose_message_kind(), peer, choose_size());
        if (request.kind & FI_MSG) request.flags |= input_.flag() ? FI_MULTI_RECV : 0;
        if (request.kind & FI_TAGGED) request.ignore = input_.below(2);
        host.post(request);
    }

    void aim(rdm::RemoteRequest& request, std::size_t size) {
        const std::size_t piece = input_.below(4) == 3 ? size / 64 * 32 : 0;
        for (const std::size_t length : {size - piece, piece})
            if (length != 0 || request.ranges.empty())
                request.ranges.push_back({input_.one_of<std::uint64_t>({0, 32, 1, 1992}), length,
                                          (large_key + input_.below(3)) % key_count});
    }

    void transfer(ProtocolHost& host, Qpn peer) {
        if (fabric_.traits.abilities.lossy) return;
        auto request = host.prepare(FI_RMA | (input_.flag() ? FI_READ : FI_WRITE), peer, choose_size());
        if (request.kind & FI_WRITE) request.flags |= choose_flags(request.buffers.size());
        aim(request, request.buffers.size());
        host.post(request);
    }

    void atomic(ProtocolHost& host, Qpn peer) {
        const rdm::Atomic atomic{static_cast<unsigned>(input_.below(32)),
                                 static_cast<unsigned>(input_.below(32))};
        const auto form =
            input_.one_of({rdm::AtomicForm::base, rdm::AtomicForm::fetch, rdm::AtomicForm::compare});
        if (fabric_.traits.abilities.lossy || !atomic.valid(form)) return;
        const bool fetches = form != rdm::AtomicForm::base;
        const Packet operands(atomic.element_size() * input_.one_of<std::size_t>({1, 16}),
                              input_.any<std::byte>());
        auto request = host.prepare(FI_ATOMIC | (fetches ? FI_READ : FI_WRITE), peer, operands.size());
        request.atomic = atomic;
        if (fetches) request.results = request.buffers;
        request.buffers = {operands.data(), atomic.modifies() ? operands.size() : 0};
        if (atomic.compares()) request.compares = request.buffers;
        aim(request, operands.size());
        host.post(request);
    }

    void move_packet(Qpn from, Qpn to, std::size_t how) {
        ProtocolHost& host = hosts_[to - first];
        using enum Tap::Plan;
        host.tap.plan =
            std::array{pass, pass, spoil, spoil, spoil, spoil, add_replay, add_spoiled_replay}[how];
        host.tap.packets_to_pass = on_shared_memory_ ? static_cast<long>(input_.below(4)) : 0;
        for (MockLink& link : fabric_.links[from])
            if (link.peer.qpn == to && !link.in_flight.empty())
                link.deliver(how == 0 ? input_.below(link.in_flight.size()) : 0);
        host.poll();
    }

    // Delivers all that is in flight, once.
    bool exchange() {
        bool worked = false;
        for (auto& [qpn, links] : fabric_.links)
            for (MockLink& link : links)
                while (!link.in_flight.empty()) link.deliver(0);
        for (ProtocolHost& host : hosts_) worked |= host.poll();
        return worked;
    }

    void settle() {
        for (int round = 0, quiet = 0; quiet < 2; ++round) {
            quiet = exchange() ? 0 : quiet + 1;
            check(round < 20'000, "traffic comes to an end");
        }
    }

    Input& input_;
    Meddler meddler_{input_};
    bool on_shared_memory_ = input_.below(3) == 2;
    MockFabric fabric_ = choose_fabric();
    MockFabric* mock_ = on_shared_memory_ ? nullptr : &fabric_;
    Settings settings_ = choose_settings();
    ProtocolHost hosts_[3] = {{mock_, settings_, meddler_, first},
                              {mock_, settings_, meddler_, second},
                              {mock_, settings_, meddler_, bystander}};
};

}  // namespace

void protocol(Input& input) { ProtocolRun(input).run(); }

}  // namespace srd::fuzz
