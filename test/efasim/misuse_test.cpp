// Each misuse gets a line that names the process, the call, the object and the rule.
#include <regex>

#include "child.hpp"

using namespace efasim;
using namespace efasim::test;

namespace {

std::string lines_of(const std::function<void()>& action) {
    const srd::Descriptor file(::memfd_create("stderr", 0)), original(::dup(STDERR_FILENO));
    ::dup2(file.get(), STDERR_FILENO);
    action();
    ::dup2(original.get(), STDERR_FILENO);
    std::string text(4096, '\0');
    text.resize(::pread(file.get(), text.data(), text.size(), 0));
    return text;
}

void check_line(const std::string& pattern, const std::function<void()>& action) {
    const std::string text = lines_of(action);
    INFO(text);
    CHECK(std::regex_match(
        text, std::regex(R"(efasim: host 0, process \d+ \(efasim-test\): )" + pattern + ".*\n")));
}

const std::string to_peer = R"( on queue pair \d+ to queue pair \d+ of host 0: )";

}  // namespace

TEST_CASE("a buffer that is not registered is named", "[.misuse]") {
    auto [a, b] = Pair();
    check_line("ibv_post_send or ibv_wr_send" + to_peer + "the buffer of 8 bytes .* is not registered",
               [&a = a, &b = b] {
                   a.send({b.buffer(8)});
                   a.next();
               });
    check_line(R"(ibv_post_recv on queue pair \d+, for a send from .*: .* is not within that key's region)",
               [&a = a, &b = b] {
                   b.receive({b.buffer(8, b.memory.size())});
                   a.send({a.buffer(8)});
                   a.next();
               });
    check_line("ibv_wr_rdma_read" + to_peer + ".* must be registered at the target", [&a = a] {
        a.read(a.buffer(8), a.buffer(8));
        a.next();
    });
}

TEST_CASE("a buffer that has been freed is named, although the request succeeds", "[.misuse]") {
    auto [a, b] = Pair();
    const ibv_sge freed = b.buffer(8, 100);
    b.memory = std::vector<std::byte>();
    check_line(R"(ibv_wr_rdma_read from queue pair \d+ of host 0 to queue pair \d+: .* has been freed)",
               [&a = a, &freed] {
                   a.read(a.buffer(8), freed);
                   CHECK(a.status() == 0);
               });
    check_line("ibv_post_send or ibv_wr_send" + to_peer + ".* has been freed", [&a = a, &b = b, &freed] {
        a.receive({a.buffer(8)});
        b.send({freed});
        CHECK(b.status() == 0);
    });
}

TEST_CASE("a buffer that is changed in flight is named", "[.misuse]") {
    auto [a, b] = Pair();
    check_line("ibv_post_send or ibv_wr_send" + to_peer + "its buffer was changed before its completion",
               [&a = a, &b = b] {
                   a.send({a.buffer(5000)});
                   a.memory[2500] = ~a.memory[2500];
                   b.receive({b.buffer(5000)});
                   a.next();
               });
    b.next();
    check_line("ibv_wr_rdma_write" + to_peer + "its buffer was changed", [&a = a, &b = b] {
        a.write(a.buffer(50'000), b.buffer(50'000), 1);
        a.memory[49'999] = ~a.memory[49'999];
        b.receive({b.buffer(0)});
        a.next();
    });
}

TEST_CASE("a missing address handle is named, at either end", "[.misuse]") {
    auto [a, b] = Pair();
    check_line(R"(ibv_post_send or ibv_wr_send on queue pair \d+: its address handle does not exist)",
               [&a = a] {
                   a.tamper([&] { return a.send({a.buffer(8)}); },
                            [](SendDescriptor& entry) { entry.address_handle = 999; });
                   a.next();
               });
    b.handle.reset();
    check_line("ibv_wr_rdma_read" + to_peer + "the target of RDMA needs an address handle", [&a = a, &b = b] {
        a.read(a.buffer(8), b.buffer(8));
        a.next();
    });
}

TEST_CASE("an overrun queue is named", "[.misuse]") {
    auto [a, b] = Pair({}, {.depth = 16});
    check_line(R"(polling completion queue \d+: 65 completions overran its 64 entries)", [&a = a, &b = b] {
        // Nothing but a reset frees a receive's slot without a poll.
        for (int count = 0; count < 65; ++count) {
            b.move_to(IBV_QPS_RESET);
            b.move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
            b.move_to(IBV_QPS_RTR);
            b.receive({b.buffer(8)});
            a.send({a.buffer(8)});
            a.next();
        }
        b.poll(0s);
    });
    check_line(R"(the send doorbell of queue pair \d+: 65 requests overrun a queue of 64)", [&a = a] {
        a.send_doorbell() += a.setup.depth + 1;
        a.quiet();
    });
}

TEST_CASE("an object that is used after a fork is named", "[.misuse]") {
    auto [a, b] = Pair();
    const auto in_child = [](const std::function<void()>& action) {
        return [action] {
            if (const pid_t child = ::fork(); child != 0) {
                ::waitpid(child, nullptr, 0);
                return;
            }
            action();
            ::_exit(0);
        };
    };
    check_line(R"(posting on queue pair \d+: it belongs to a process from which this one was forked)",
               in_child([&a = a] { a.receive({a.buffer(8)}); }));
    check_line(R"(polling on completion queue \d+: it belongs)", in_child([&a = a] { a.poll(0s); }));
    check_line("a command of libibverbs on a device: it belongs",
               in_child([&a = a] { a.make_region(a.memory, 0); }));
}
