#include "device/udp/faulty_network.hpp"

namespace srd::udp {
namespace {

// A reordered datagram is held back for up to this long.
constexpr Duration max_lag = 200us;

}  // namespace

Network::Sent FaultyNetwork::send(const Place& to, PathIndex path, Bytes datagrams,
                                  std::size_t segment_size) {
    for (std::size_t offset = 0; offset < datagrams.size(); offset += segment_size) {
        const Bytes datagram = datagrams.subspan(offset, std::min(segment_size, datagrams.size() - offset));
        if (!strikes(faults_.loss)) forward(to, path, datagram);
        if (strikes(faults_.duplication)) forward(to, path, datagram);
    }
    return Sent::yes;
}

bool FaultyNetwork::receive(DatagramEvents& events, bool thorough) {
    for (const Time time = now(); deadline() <= time; held_.erase(held_.begin())) {
        const auto& [to, path, datagram] = held_.begin()->second;
        inner_->send(to, path, datagram, datagram.size());
    }
    return inner_->receive(events, thorough);
}

bool FaultyNetwork::strikes(double probability) {
    if (probability == 0 || !std::bernoulli_distribution(probability)(random_)) return false;
    ++stats_.faults_injected;
    return true;
}

void FaultyNetwork::forward(const Place& to, PathIndex path, Bytes datagram) {
    Duration lag = faults_.delay;
    if (strikes(faults_.reordering)) lag += Duration(1 + random_() % max_lag.count());
    if (lag == 0s)
        inner_->send(to, path, datagram, datagram.size());
    else
        held_.emplace(now() + lag, Held{to, path, {datagram.begin(), datagram.end()}});
}

}  // namespace srd::udp
