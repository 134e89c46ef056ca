#include "network.hpp"

#include "base/random.hpp"
#include "device/udp/faulty_network.hpp"
#include "device/udp/queue_pair.hpp"
#include "device/udp/socket.hpp"

namespace efasim {
namespace {

using namespace srd;
using namespace srd::udp;

// A link that lacks its peer's qkey keeps knocking at a closed port, since a named service may be about to
// start. Nobody knows a QPN before its queue pair exists, so this turns the kernel's refusal into the peer's.
class ImpatientNetwork final : public Network, private DatagramEvents {
public:
    explicit ImpatientNetwork(std::unique_ptr<Network> inner) : inner_(std::move(inner)) {}

    Time now() const override { return inner_->now(); }
    Place place() const override { return inner_->place(); }
    std::size_t receive_window() const override { return inner_->receive_window(); }
    std::size_t datagram_size(const Place& to) const override { return inner_->datagram_size(to); }
    int descriptor() const override { return inner_->descriptor(); }
    Time deadline() const override { return inner_->deadline(); }
    Sent send(const Place& to, PathIndex path, const Train& train) override {
        return inner_->send(to, path, train);
    }
    bool receive(DatagramEvents& events, bool thorough) override {
        events_ = &events;
        return inner_->receive(*this, thorough);
    }

private:
    void on_datagram(const Place& from, Bytes datagram, Congestion congestion) override {
        events_->on_datagram(from, datagram, congestion);
    }
    void on_refusal(Bytes quoted) override {
        Bytes rest = quoted;
        const auto header = take<Header>(rest);
        if (!header || header->kind != Kind::hello) return events_->on_refusal(quoted);
        const Header reset{.to = header->from,
                           .from = header->to,
                           .sequence = static_cast<std::uint32_t>(Status::no_destination)};
        events_->on_datagram({}, bytes_of(reset), Congestion::none);
    }

    std::unique_ptr<Network> inner_;
    DatagramEvents* events_ = nullptr;
};

}  // namespace

std::unique_ptr<srd::QueuePair> open_software_srd(const QueuePairContext& context, DeviceId device) {
    const Place place = place_of(device, 0);
    const Faults& faults = context.settings.faults;
    std::unique_ptr<Network> network =
        std::make_unique<Socket>(place, PortRange{}, Socket::working_offload());
    if (faults.affect_datagrams())
        network = std::make_unique<FaultyNetwork>(std::move(network), faults, context.stats);
    const Address name{.qpn = network->place().qpn, .qkey = unguessable<std::uint32_t>(), .gid = place.gid};
    return std::make_unique<UdpQueuePair>(context, std::make_unique<ImpatientNetwork>(std::move(network)),
                                          name);
}

}  // namespace efasim
