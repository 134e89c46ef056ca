// Queue pairs of one device, for the tests of the contract.
#pragma once

#include <sys/mman.h>

#include <functional>

#include "base/descriptor.hpp"
#include "device/efa/discovery.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::test {

struct DeviceRow {
    const char* name;
    std::unique_ptr<QueuePair> (*open)(Node& node);
    Status wrong_qkey = Status::no_destination;
    Status turned_away = Status::remote_abort;
    bool merges_links = true;  // that two queue pairs open to each other at once
    bool exposes_for_writes = true;
    bool borrows = true;
    bool acknowledges_alone = false;  // with no poll by the receiver
};

inline std::unique_ptr<QueuePair> open_efa(Node& node) {
    const efa::DeviceInfo& info = efa::list_devices().front();
    node.device = efa::open_device(info, node.settings, false);
    return node.device->open_queue_pair(node.context(), info.address);
}

inline const DeviceRow efa_device{.name = "efa",
                                  .open = open_efa,
                                  .merges_links = false,
                                  .exposes_for_writes = false,
                                  .acknowledges_alone = true};

inline bool on_efa() { return Settings::from_environment().device == DeviceChoice::efa; }

// Nodes are polled only when their descriptor or their deadline says so, which makes every test one of
// wake-ups too.
class Cluster {
public:
    explicit Cluster(const DeviceRow& device) : device(device) {}

    Node& add(std::uint8_t protocol_version = 0) {
        Node& node = nodes_.emplace_back();
        node.protocol_version = protocol_version;
        node.queue_pair = device.open(node);
        return node;
    }

    bool run_until(const std::function<bool()>& done, Duration limit = 20s) {
        const Time deadline = Clock::now() + limit;
        std::vector<Time> wake_at(nodes_.size());
        std::vector<pollfd> fds;
        for (Node& node : nodes_) fds.push_back({node.queue_pair->descriptor(), POLLIN, 0});
        std::vector<std::uint64_t> sent(nodes_.size());
        while (!done()) {
            for (std::size_t index = 0; index < nodes_.size(); ++index) {
                const std::uint64_t total = packets_sent(nodes_[index]);
                if (std::exchange(sent[index], total) != total) wake_at[index] = {};
            }
            wait_for(fds, std::min(deadline, *std::min_element(wake_at.begin(), wake_at.end())));
            if (Clock::now() >= deadline) return false;
            for (std::size_t index = 0; index < nodes_.size(); ++index) {
                if (fds[index].revents || wake_at[index] <= Clock::now())
                    wake_at[index] = serve(nodes_[index]);
            }
        }
        return true;
    }
    void settle() {
        run_until([] { return false; }, 10ms);
    }

    // Both ends of a link that is up.
    std::pair<End*, End*> link(Node& from, Node& to) {
        const std::size_t before = to.ends.size();
        End& near = from.connect(to.address());
        REQUIRE(run_until([&] { return near.advances > 0 && to.ends.size() > before; }));
        return {&near, &to.ends.back()};
    }

    bool carry(End& from, End& to, std::uint32_t count) {
        return run_until([&] { return from.send_up_to(count) && to.received.size() >= count; }) &&
               to.got_exactly(count);
    }

    // Gives the time at which to poll again.
    static Time serve(Node& node) {
        if (node.poll()) return {};
        const Time wanted = node.queue_pair->arm();
        return node.queue_pair->poll(QueuePair::Depth::quick) ? Time{} : wanted;
    }

    DeviceRow device;

private:
    static std::uint64_t packets_sent(const Node& node) {
        std::uint64_t total = 0;
        for (const End& end : node.ends) total += end.sent;
        return total;
    }

    std::deque<Node> nodes_;
};

// Gives what `action` wrote to standard error.
inline std::string told_by(const std::function<void()>& action) {
    const Descriptor file(checked(::memfd_create("stderr", 0), "memfd_create"));
    struct Restore {
        Descriptor saved{::dup(STDERR_FILENO)};
        ~Restore() { ::dup2(saved.get(), STDERR_FILENO); }
    } const restore;
    ::dup2(file.get(), STDERR_FILENO);
    action();
    std::string text(4 * KiB, '\0');
    text.resize(checked(::pread(file.get(), text.data(), text.size(), 0), "pread"));
    return text;
}

inline std::string version_line(const Address& peer, int theirs, const char* subject, int ours) {
    return concat("srd: the peer at ", peer.place(), " has version ", theirs, " of the ", subject,
                  " and we have version ", ours, "; use the same srd release on both sides\n");
}

}  // namespace srd::test
