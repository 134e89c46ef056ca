// What only forged packets can show of EFA's links. These need a device, so they run with the contract.
#include <thread>

#include "device/cluster.hpp"
#include "device/efa/queue_pair.hpp"

namespace srd::efa {
namespace {

using namespace test;
using RawPacket = std::vector<std::byte>;

template <class... Parts>
RawPacket packet_of(const Parts&... parts) {
    RawPacket packet((sizeof parts + ...));
    MutableBytes output = packet;
    (put(output, parts), ...);
    return packet;
}

// As if the device had received it. Only this kind of cast reaches a private base.
void inject(Node& node, const Received& received) {
    ((WorkEvents&)static_cast<EfaQueuePair&>(*node.queue_pair)).on_receive(received);
}

RawPacket forge_greeting(const EfaHeader& header, const Address& sender, Node& to) {
    const GreetingKind kind = header.kind == EfaKind::hello ? GreetingKind::hello : GreetingKind::welcome;
    return packet_of(
        header, Greeter(to.context(), sender, "", wire_version)
                    .sign(kind, to.address(), EfaParameters{}, bytes_of(EfaBinding{header, to.address()})));
}

// A hardware queue pair that sends what it is given, and keeps what arrives.
class RawPeer final : private WorkEvents {
public:
    explicit RawPeer(Node& host)
        : device_(static_cast<EfaDevice&>(*host.device)),
          handle_(device_.domain().address_handle(host.address().gid)),
          queues_(device_, host.context(), qkey),
          address_(host.address()) {
        address_.qpn = queues_.qpn();
        address_.qkey = qkey;
    }

    const Address& address() const { return address_; }

    void send(const RawPacket& packet, const Address& to) {
        Work& work = *queues_.next_free();
        work.address_handle = handle_->get();
        work.qpn = to.qpn;
        work.qkey = to.qkey;
        work.size = packet.size();
        std::copy(packet.begin(), packet.end(), work.buffer.begin());
        queues_.stage(work);
        queues_.ring_doorbell();
    }

    EfaHeader await(Node& sender) {
        for (const Time deadline = Clock::now() + 20s; !header_ && Clock::now() < deadline;) {
            if (!sender.poll() && !queues_.poll(*this)) std::this_thread::sleep_for(100us);
        }
        REQUIRE(header_);
        return *std::exchange(header_, std::nullopt);
    }

private:
    static constexpr std::uint32_t qkey = 7;

    void on_completion(Work&, Status) override {}
    bool on_postponed(Work&) override { return true; }
    void on_receive(const Received& received) override {
        Bytes packet = received.packet;
        header_ = take<EfaHeader>(packet);
    }

    EfaDevice& device_;
    std::shared_ptr<const AddressHandle> handle_;
    WorkQueues queues_;
    Address address_;
    std::optional<EfaHeader> header_;
};

#define TWO_NODES_ON_EFA                                     \
    if (!on_efa()) SKIP_BECAUSE("FI_SRD_DEVICE is not efa"); \
    Cluster cluster(efa_device);                             \
    Node &a = cluster.add(), &b = cluster.add()

TEST_CASE("EFA: a successor that the device vouches for ends the links to its predecessor",
          "[contract][efa]") {
    TWO_NODES_ON_EFA;
    const auto [near, far] = cluster.link(a, b);
    Address successor = a.address();
    successor.qkey ^= 1;
    EfaHeader header{.kind = EfaKind::hello, .from = LinkId{5}, .sender_qkey = successor.qkey};
    std::optional<Gid> source = successor.gid;
    bool ends = true;
    SECTION("by a hello") {}
    SECTION("by a welcome") {
        header.kind = EfaKind::welcome;
        header.to = static_cast<EfaLink*>(b.connect(successor).link)->id();
    }
    SECTION("but not by a hello from an unknown source") {
        source.reset();
        ends = false;
    }
    SECTION("nor by a second link of the same incarnation") {
        header.sender_qkey = successor.qkey = a.address().qkey;
        ends = false;
    }
    inject(b, {{}, source, successor.qpn, forge_greeting(header, successor, b)});
    b.poll();
    CHECK(b.ends.size() == 2);
    CHECK(far->failure == (ends ? std::optional(Status::remote_abort) : std::nullopt));
    if (!ends) CHECK(cluster.carry(*near, *far, 10));
}

TEST_CASE("EFA: a hello of version 1 gets status 18, and both versions are named once", "[contract][efa]") {
    TWO_NODES_ON_EFA;
    RawPeer old(a);
    const bool device_knows_source = GENERATE(true, false);
    const EfaHeader header{1, EfaKind::hello, 0, LinkId::none, LinkId{5}, old.address().qkey};
    const RawPacket hello = packet_of(header, old.address(), EfaParameters{}, Proof{});
    std::vector<EfaHeader> answers;
    const std::string told = told_by([&] {
        while (answers.size() < 2) {
            if (device_knows_source)
                old.send(hello, b.address());
            else
                inject(b, {.source_qpn = old.address().qpn, .packet = hello});
            answers.push_back(old.await(b));
        }
    });
    for (const EfaHeader& answer : answers) {
        CHECK(answer.kind == EfaKind::close);
        CHECK(answer.to == header.from);
        CHECK(Status{answer.status} == Status::feature_mismatch);
    }
    CHECK(told == version_line(old.address(), 1, "EFA format", 2));
    CHECK(b.ends.empty());
}

TEST_CASE("EFA: a refusal by version 1 is status 18, and both versions are named", "[contract][efa]") {
    TWO_NODES_ON_EFA;
    RawPeer old(a);
    const End& end = b.connect(old.address());
    const EfaHeader hello = old.await(b);
    const auto status = static_cast<std::uint16_t>(Status::feature_mismatch);
    old.send(packet_of(EfaHeader{1, EfaKind::close, status, hello.from, hello.to}), b.address());
    CHECK(told_by([&] { cluster.run_until([&] { return end.failure.has_value(); }); }) ==
          version_line(old.address(), 1, "EFA format", 2));
    CHECK(end.failure == Status::feature_mismatch);
}

TEST_CASE("EFA: a link fails only once the device has given back what it borrowed", "[contract][efa]") {
    TWO_NODES_ON_EFA;
    const auto [near, far] = cluster.link(a, b);
    auto& link = static_cast<EfaLink&>(*near->link);
    RawPacket payload(4 * KiB);
    const MemoryOwner owner{nullptr, a.device->local_registrar()->register_memory(payload, {})};
    const Slice slice{payload.data(), payload.size(), &owner};
    CHECK_FALSE(link.borrows(Slice::of(payload)));
    REQUIRE(link.borrows(slice));
    REQUIRE_FALSE(link.reserve(payload.size(), payload.size()).empty());
    link.gather(0, slice);
    CHECK(a.stats.efa_packets_gathered == 1);
    CHECK(owner.registration.use_count() == 2);

    // The doorbell rings only at the end of this poll.
    link.cut_off(Status::remote_abort);
    a.poll();
    CHECK_FALSE(near->failure);
    REQUIRE(cluster.run_until([&] { return a.ends[0].failure.has_value(); }));
    CHECK(owner.registration.use_count() == 1);
}

TEST_CASE("EFA: threads share and release address handles with no lock of their own", "[contract][efa]") {
    TWO_NODES_ON_EFA;
    ProtectionDomain& domain = static_cast<EfaDevice&>(*a.device).domain();
    const Gid gid = b.address().gid;
    const std::uint16_t number = domain.address_handle(gid)->number();
    std::atomic<int> wrong = 0;
    const auto churn = [&] {
        for (int round = 0; round < 300; ++round) {
            const auto handle = domain.address_handle(gid);
            wrong += domain.gid_of(handle->number()) != gid;
        }
    };
    std::thread other(churn);
    churn();
    other.join();
    CHECK(wrong == 0);
    CHECK_FALSE(domain.gid_of(number));
}

}  // namespace
}  // namespace srd::efa
