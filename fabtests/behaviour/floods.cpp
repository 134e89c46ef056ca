// Far more messages than the receiver has receives for, measured by what they cost its process.
#include <cstring>
#include <fstream>

#include "harness/harness.hpp"

namespace {

// What docs/limits.md promises for one sender, with the default budget. One message may straddle the budget,
// and one the credit.
constexpr size_t payload_bound(size_t size) { return 32 * MiB + 4 * MiB + 2 * std::max(size, 64 * KiB); }
constexpr size_t memory_bound = 128 * MiB;

// EFA's packet buffers, which have a bound of their own and never shrink. They alone are kept from a fork.
size_t packet_buffers_of(pid_t process) {
    std::ifstream areas("/proc/" + std::to_string(process) + "/smaps");
    size_t total = 0, resident = 0;
    for (std::string line; over_efa() && std::getline(areas, line);) {
        if (line.starts_with("Rss:")) resident = std::stoul(line.substr(4)) * KiB;
        if (line.starts_with("VmFlags:") && line.find(" dc") != std::string::npos) total += resident;
    }
    return total;
}

// Message i has tag i, and its bytes start at a place of their own in one pattern.
struct Messages {
    static constexpr size_t places = 65521;

    const uint8_t* bytes(size_t index) const { return source.data() + index % places; }

    size_t size;
    size_t count;
    Buffer source = pattern(size + places);
};

// Each receive takes any tag, so a message that overtook another lands in the wrong one.
size_t count_right_messages(Child& child, size_t size, size_t count) {
    constexpr size_t depth = 16;
    const Messages messages{size, count};
    Buffer slots(depth * size);
    std::vector<size_t> awaited(depth);
    size_t posted = 0, right = 0;
    const auto post_in = [&](size_t slot) {
        if (posted == count) return;
        awaited[slot] = posted++;
        OK(fi_trecv(child.node.ep, &slots[slot * size], size, nullptr, child.parent, 0, ~0ULL,
                    context(slot)));
    };
    for (size_t slot = 0; slot < depth; ++slot) post_in(slot);
    for (size_t done = 0; done < count; ++done) {
        fi_cq_tagged_entry entry{};
        OK(fi_cq_sread(child.node.cq, &entry, 1, nullptr, patience_ms));
        const auto slot = reinterpret_cast<size_t>(entry.op_context);
        right += entry.tag == awaited[slot] && entry.len == size &&
                 memcmp(&slots[slot * size], messages.bytes(entry.tag), size) == 0;
        post_in(slot);
    }
    return right;
}

class Flood {
public:
    Flood(size_t size, size_t count) : messages_{size, count} {}

    // Until all have reached the receiver, or it has made the sender wait.
    void offer() {
        until(
            [&] {
                send_more();
                return sent_ == messages_.count
                           ? receiver.stat("unexpected_messages") >= unexpected_before_ + sent_
                           : receiver.stat("peers_paused") > 0;
            },
            2min);
        settle();
        send_more();
    }

    void check_that_others_pass() {
        Node other;
        other.insert(receiver.name());
        receiver.start([name = other.name()](Child& child) {
            Buffer in(large);
            child.node.receive(in, ~0ULL, child.node.insert(name));
            child.node.done(&in);
            return in == pattern(large);
        });
        Buffer out = pattern(large);
        other.send(out, 0, ~0ULL);
        CHECK(other.result(&out) == succeeded);
        CHECK(receiver.finish());

        sender_.write(out, receiver.memory(to_receiver_));
        CHECK(sender_.result(&out) == succeeded);
        CHECK(receiver.holds(large, 1));
    }

    void check_that_all_arrive() {
        receiver.start([size = messages_.size, count = messages_.count](Child& child) {
            return count_right_messages(child, size, count);
        });
        until([&] { return send_more() || receiver.finished(); }, 5min);
        sender_.polled = false;
        CHECK(receiver.finish(5min) == messages_.count);
        CHECK(sender_.stat("errors") == 0);
        CHECK(sender_.stat(over_shm() ? "shm_packets_sent" : packets_sent()) >= messages_.count);
    }

    size_t peak_cost() const { return memory("VmHWM") - resident_before_; }
    void check_that_memory_comes_back() const {
        until([&] { return memory("VmRSS") < resident_before_ + 8 * MiB; });
    }
    bool all_sent() const { return sent_ == messages_.count; }

    Process receiver{{.wait = FI_WAIT_UNSPEC}};

private:
    size_t memory(const char* figure) const {
        return memory_of(receiver.pid(), figure) - packet_buffers_of(receiver.pid());
    }

    // Without a poll between them, as fast as they are accepted. True once all are.
    bool send_more() {
        for (; !all_sent(); ++sent_) {
            const ssize_t result = fi_tsend(sender_.ep, messages_.bytes(sent_), messages_.size, nullptr,
                                            to_receiver_, sent_, nullptr);
            if (result == -FI_EAGAIN) break;
            OK(result);
        }
        return all_sent();
    }

    Messages messages_;
    Node sender_{{.selective = true}};
    fi_addr_t to_receiver_ = receiver.connect(sender_);
    size_t resident_before_ = memory("VmRSS");
    size_t unexpected_before_ = receiver.stat("unexpected_messages");
    size_t sent_ = 0;
};

void check_bounded(size_t size, size_t count) {
    Flood flood(size, count);
    flood.offer();
    CHECK(flood.receiver.stat("peers_throttled") > 0);
    CHECK(flood.receiver.stat("unexpected_bytes") <= payload_bound(size));
    flood.check_that_others_pass();
    flood.check_that_all_arrive();
    CHECK(flood.peak_cost() <= memory_bound);
    flood.check_that_memory_comes_back();
}

}  // namespace

TEST_CASE("100,000 small unexpected messages cost the receiver at most 64 MiB", "[flood]") {
    Flood flood(GENERATE(8, 256), 100'000);
    flood.offer();
    CHECK(flood.all_sent());
    flood.check_that_all_arrive();
    CHECK(flood.peak_cost() <= 64 * MiB);
}

TEST_CASE("a million unexpected messages stay within the budget, and block nobody else", "[flood]") {
    check_bounded(small, 1'000'000);
}

TEST_CASE("the longest messages that are sent unasked stay within the budget", "[flood]") {
    check_bounded(over_shm() || over_efa() ? 64 * KiB : 256 * KiB, 8000);
}

TEST_CASE("the size that the allocator rounds up most stays within the budget", "[flood][slow]") {
    check_bounded(4 * KiB + 1, 250'000);
}

TEST_CASE("10 GiB of unexpected messages stay within the budget, and block nobody else", "[flood][slow]") {
    check_bounded(64 * KiB, 10 * 1024 * MiB / (64 * KiB));
}

TEST_CASE("a peer waits while the entries that it has caused lie unread", "[flood]") {
    constexpr size_t count = 260'000;
    const bool writes = GENERATE(true, false);
    Process sender({.caps = usual_caps | FI_MULTI_RECV, .selective = true});
    Node target({.caps = usual_caps | FI_MULTI_RECV, .wait = FI_WAIT_UNSPEC});
    sender.connect(target);
    target.polled = false;
    Buffer memory(KiB);
    const Region region(target, memory);
    const iovec part = memory.whole();
    const fi_msg buffer{&part, nullptr, 1, FI_ADDR_UNSPEC, &memory, 0};
    OK(fi_recvmsg(target.ep, &buffer, FI_MULTI_RECV | FI_COMPLETION));

    // Messages of no length never use a multi-receive buffer up.
    sender.start([writes, remote = region.at(0)](Child& child) {
        for (uint64_t i = 0; i < count; ++i) {
            POST(writes ? fi_inject_writedata(child.node.ep, &i, sizeof i, i, child.parent, remote.addr,
                                              remote.key)
                        : fi_injectdata(child.node.ep, nullptr, 0, i, child.parent));
        }
    });
    until([&] { return target.stat("peers_paused") > 0; }, 1min);
    settle(300ms);
    CHECK_FALSE(sender.finished());

    size_t right = 0;
    fi_cq_tagged_entry entry{};
    while (right < count && fi_cq_sread(target.cq, &entry, 1, nullptr, patience_ms) == 1 &&
           entry.data == right)
        ++right;
    CHECK(right == count);
    sender.finish();
}
