// Processes that come and go in mid-transfer. errors.cpp has those that are killed or stopped.
#include "faults.hpp"

TEST_CASE("when a peer closes with traffic in flight, each operation ends, and none ends wrongly",
          "[faults]") {
    const size_t taken_first = GENERATE(0, 1, 7);
    Process peer;
    Node node;
    const Remote remote = peer.memory(peer.connect(node));
    peer.start([=](Child& child) {
        std::deque<Buffer> in(8, Buffer(large));
        child.message = pattern(large, 1);
        for (Buffer& buffer : in) {
            child.node.receive(buffer);
            child.node.send(child.message, child.parent);
        }
        for (size_t i = 0; i < taken_first; ++i) child.node.done(&in[i]);
        OK(child.node.ep.close());
        child.message.scribble();
        for (Buffer& buffer : in) buffer.scribble();
        const Buffer memory = child.memory;
        settle();
        return child.memory == memory && std::count(in.begin(), in.end(), child.message) == std::ssize(in);
    });
    std::deque<Buffer> in(8, Buffer(large)), out(16, pattern(large, 2));
    for (size_t i = 0; i < in.size(); ++i) {
        node.receive(in[i]);
        node.send(out[2 * i], remote.peer);
        node.write(out[2 * i + 1], remote);
    }
    CHECK(peer.finish());  // Nothing touched its buffers after the close.

    for (Buffer& buffer : out) {
        const Completion entry = node.result(&buffer);
        CHECK((entry.err == 0 || peer_left(entry)));
    }
    for (Buffer& buffer : in) {
        fi_cancel(node.ep.id(), &buffer);
        const Completion entry = node.result(&buffer);
        CHECK((entry.err == 0 ? buffer == pattern(large, 1) : entry.err == FI_ECANCELED || peer_left(entry)));
    }
}

TEST_CASE("transfers survive the removal and reinsertion of their peer's address", "[faults][av]") {
    Process peer;
    Node node, bystander;
    fi_addr_t address = peer.connect(node);
    const bool index_is_reused = GENERATE(false, true);
    peer.stop();
    std::deque<Buffer> out;
    for (const size_t size : {large, small, medium, large, small}) {
        node.send(out.emplace_back(pattern(size, out.size())), address);
        OK(fi_av_remove(node.av, &address, 1, 0));
        if (index_is_reused && out.size() == 1) CHECK(works(node, node.insert(bystander), bystander));
        address = node.insert(peer.name());
    }
    peer.resume();
    CHECK(peer.run([name = node.name()](Child& child) {
        size_t seed = 0;
        for (const size_t size : {large, small, medium, large, small}) {
            Buffer in(size);
            child.node.receive(in);
            OK(fi_av_remove(child.node.av, &child.parent, 1, 0));
            Node::poll_all();
            child.parent = child.node.insert(name);
            child.node.done(&in);
            if (in != pattern(size, seed++)) return false;
        }
        return true;
    }));
    for (Buffer& buffer : out) CHECK(node.result(&buffer) == succeeded);
    CHECK(bystander.quiet());
    check_traffic(node, peer, address);
}

TEST_CASE("what was meant for a process does not reach its successor", "[faults]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    const Options named{.host = "127.0.0.1", .service = service.c_str()};
    Process first(named);
    Node node;
    const Remote old = first.memory(first.connect(node));
    first.stop();
    Buffer message = pattern(large), written = pattern(small);
    node.send(message, old.peer);
    first.kill();
    Process second(named);

    CHECK(peer_left(node.result(&message)));
    node.write(written, second.memory(old.peer));
    CHECK(peer_left(node.result(&written)));
    CHECK(second.untouched());
    CHECK(second.stat("messages_received") == 0);
    check_traffic(node, second, second.connect(node));
}

TEST_CASE("messages wait for a named peer to start, and for it to start again", "[faults]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    Node node;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    REQUIRE(fi_av_insertsvc(node.av, "127.0.0.1", service.c_str(), &address, 0, nullptr) == 1);
    for (int life = 0; life < 2; ++life) {
        Buffer out = pattern(large, life), unwanted(large);
        node.send(out, address);
        CHECK(node.quiet());
        {
            Node late({.host = "127.0.0.1", .service = service.c_str()});
            Buffer in(large);
            late.receive(in);
            late.done(&in);
            CHECK(in == out);
            CHECK(node.result(&out) == succeeded);
            node.send(unwanted, address);
        }
        CHECK(peer_left(node.result(&unwanted)));
    }
}

TEST_CASE("fork and system do no harm to a stream of transfers", "[faults]") {
    Process peer;
    Node node;
    check_traffic(node, peer, peer.connect(node), [] {
        for (int i = 0; i < 3; ++i) {
            Node::poll_all();
            CHECK(system("exit 0") == 0);
            CHECK(reap(spawn([] { exit(0); })) == 0);
        }
    });
}
