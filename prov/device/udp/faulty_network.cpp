#include "device/udp/faulty_network.hpp"

namespace srd::udp {
namespace {

// A reordered datagram is held back for up to this long.
constexpr Duration max_lag = 200us;

}  // namespace

Network::Sent FaultyNetwork::send(const Route& to, PathIndex path, const Train& train) {
    for (Train rest = train; !rest.empty();) {
        const Train datagram = rest.pop();
        if (!strikes(faults_.loss) && !forward(to, path, datagram)) return Sent::unreadable;
        if (strikes(faults_.duplication) && !forward(to, path, datagram)) return Sent::unreadable;
    }
    return Sent::yes;
}

bool FaultyNetwork::receive(DatagramEvents& events, bool thorough) {
    for (const Time time = now(); deadline() <= time; held_.erase(held_.begin())) {
        const auto& [to, path, datagram] = held_.begin()->second;
        inner_->send(to, path, {datagram});
    }
    return inner_->receive(events, thorough);
}

bool FaultyNetwork::strikes(double probability) {
    if (probability == 0 || !std::bernoulli_distribution(probability)(random_)) return false;
    ++stats_.faults_injected;
    return true;
}

bool FaultyNetwork::forward(const Route& to, PathIndex path, const Train& datagram) try {
    Duration lag = faults_.delay;
    if (strikes(faults_.reordering)) lag += Duration(1 + random_() % max_lag.count());
    if (lag == 0s) return inner_->send(to, path, datagram) != Sent::unreadable;
    const auto held =
        held_.emplace(now() + lag, Held{to, path, std::vector<std::byte>(datagram.bytes.size())});
    datagram.copy_to(held->second.datagram);
    return true;
} catch (const std::bad_alloc&) {
    return true;  // one more loss
}

}  // namespace srd::udp
