// FI_EP_MSG and passive endpoints.
#include "faults.hpp"

namespace {

const Options connected{.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC, .type = FI_EP_MSG};

// One of either kind: `err` is 0 unless it is an error.
struct ConnectionEvent {
    uint32_t kind = 0;
    fid* subject = nullptr;
    Info info;
    Buffer data;
    int err = 0;
    int status = 0;
};

ConnectionEvent next_event(Node& node, Where where = {}) {
    alignas(fi_eq_cm_entry) std::array<uint8_t, sizeof(fi_eq_cm_entry) + 512> bytes;
    uint32_t kind = 0;
    const ssize_t size = fi_eq_sread(node.eq, &kind, bytes.data(), bytes.size(), patience_ms, 0);
    if (size == -FI_EAVAIL) {
        fi_eq_err_entry error{};
        if (fi_eq_readerr(node.eq, &error, 0) != sizeof error) fail("fi_eq_readerr", where);
        return {0,         error.fid,       nullptr, Buffer(error.err_data, error.err_data_size),
                error.err, error.prov_errno};
    }
    require_success(size, "fi_eq_sread", where);
    const auto* entry = reinterpret_cast<const fi_eq_cm_entry*>(bytes.data());
    return {kind, entry->fid, Info(entry->info), Buffer(entry->data, size - sizeof *entry)};
}

bool has_no_event(Node& node) {
    settle();
    fi_eq_cm_entry entry;
    uint32_t kind = 0;
    return fi_eq_read(node.eq, &kind, &entry, sizeof entry, 0) == -FI_EAGAIN;
}

struct Server {
    explicit Server(const Options& options = connected) : node(options) {
        OK(node.ep.close());  // which may have its port
        OK(fi_passive_ep(node.fabric, node.info.get(), passive.out(), nullptr));
        OK(fi_pep_bind(passive, node.eq.id(), 0));
        OK(fi_listen(passive));
        OK(fi_getname(passive.id(), name.bytes.data(), &name.size));
    }

    ConnectionEvent next_request(Where where = {}) {
        ConnectionEvent request = next_event(node, where);
        if (request.kind != FI_CONNREQ || request.subject != passive.id()) fail("that is no request", where);
        return request;
    }
    void accept_next(Where where = {}) {
        node.replace_endpoint(node.open_endpoint(next_request(where).info.get()));
        OK(fi_accept(node.ep, nullptr, 0));
        if (next_event(node, where).kind != FI_CONNECTED) fail("the server is not connected", where);
    }

    Node node;
    Handle<fid_pep> passive;
    Name name;
};

struct Connected {
    Connected() {
        OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
        server.accept_next();
        if (next_event(client).kind != FI_CONNECTED) fail("the client is not connected");
    }

    Server server;
    Node client{connected};
};

}  // namespace

TEST_CASE("a connection carries data in its request and its acceptance", "[connections]") {
    const size_t size = GENERATE(0, 100, 256, 300);
    const Buffer asking = pattern(size, 1), answer = pattern(size, 2);
    Server server;
    Node client(connected);
    size_t most = 0, option_size = sizeof most;
    OK(fi_getopt(server.passive.id(), FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &option_size));
    CHECK(most == 256);

    OK(fi_connect(client.ep, server.name.bytes.data(), asking.data(), size));
    const ConnectionEvent request = server.next_request();
    CHECK(request.data == asking.slice(0, std::min(size, most)));
    server.node.replace_endpoint(server.node.open_endpoint(request.info.get()));
    OK(fi_accept(server.node.ep, answer.data(), size));

    const ConnectionEvent at_client = next_event(client), at_server = next_event(server.node);
    CHECK((at_client.kind == FI_CONNECTED && at_client.subject == client.ep.id()));
    CHECK(at_client.data == answer.slice(0, std::min(size, most)));
    CHECK((at_server.kind == FI_CONNECTED && at_server.subject == server.node.ep.id() &&
           at_server.data.empty()));
    Name client_s_peer, server_s_peer;
    OK(fi_getpeer(client.ep, client_s_peer.bytes.data(), &client_s_peer.size));
    OK(fi_getpeer(server.node.ep, server_s_peer.bytes.data(), &server_s_peer.size));
    CHECK((client_s_peer == server.node.name() && server_s_peer == client.name()));
    CHECK(client.stat("connections") == 1);
}

TEST_CASE_METHOD(Connected, "a connection takes messages, RMA and atomics, whatever address they name",
                 "[connections]") {
    const fi_addr_t ignored = GENERATE(fi_addr_t{0}, fi_addr_t{7}, FI_ADDR_UNSPEC);
    for (const size_t size : {small, medium, large}) {
        Buffer out = pattern(size), in(size), back(size), memory(size);
        server.node.receive(in, 3, ignored);
        client.send(out, ignored, 3);
        server.node.done(&in);
        client.done(&out);
        const Region region(client, memory);
        server.node.write(in, region.at(ignored));
        server.node.done(&in);
        server.node.read(back, region.at(ignored));
        server.node.done(&back);
        CHECK(back == out);
    }
    uint64_t word = 41, fetched = 0;
    const Region region(server.node, &word, sizeof word);
    client.fetch_add(fetched, region.at(ignored));
    client.done(&fetched);
    CHECK(fetched == 41);
    check_device(client, over_shm());
}

TEST_CASE_METHOD(Connected, "a connection's receive into null takes no bytes", "[connections][bad input]") {
    for (const size_t size : {0, 8}) {
        OK(fi_recv(client.ep, nullptr, 100, nullptr, 0, context(1)));
        OK(fi_inject(server.node.ep, "12345678", size, 0));
        CHECK(client.result(context(1)).err == (size == 0 ? 0 : FI_ETRUNC));
    }
}

TEST_CASE("a request that is rejected, or whose endpoint closes, is refused", "[connections]") {
    const auto [opens_endpoint, rejects] =
        GENERATE(std::pair{false, true}, std::pair{true, true}, std::pair{true, false});
    Server server;
    Node client(connected);
    Buffer in(small);
    client.receive(in);
    OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
    const ConnectionEvent request = server.next_request();
    if (opens_endpoint) server.node.replace_endpoint(server.node.open_endpoint(request.info.get()));
    const Buffer reason = pattern(rejects ? 40 : 0);
    if (rejects) OK(fi_reject(server.passive, request.info->handle, reason.data(), reason.size()));
    if (rejects && opens_endpoint) CHECK(fi_accept(server.node.ep, nullptr, 0) == -FI_EOPBADSTATE);
    if (!rejects) OK(server.node.ep.close());
    CHECK(fi_reject(server.passive, request.info->handle, nullptr, 0) == -FI_EINVAL);

    const ConnectionEvent refusal = next_event(client);
    CHECK((refusal.err == FI_ECONNREFUSED && refusal.subject == client.ep.id()));
    CHECK(refusal.data == reason);
    CHECK(client.result(&in).err == FI_ECANCELED);
    CHECK(has_no_event(client));
}

TEST_CASE("a connection to nobody, or to an endpoint that does not listen, is refused",
          "[connections][bad input]") {
    const CapturedStderr complaints;
    Node client(connected), connectionless, active(connected);
    const Name gone = Server().name;
    const Name target = std::array{gone, connectionless.name(), active.name()}[GENERATE(0, 1, 2)];
    OK(fi_connect(client.ep, target.bytes.data(), nullptr, 0));
    const ConnectionEvent refusal = next_event(client);
    CHECK(refusal.err == FI_ECONNREFUSED);
    CHECK(contains(complaints.text(), "FI_EP_MSG") == (target == connectionless.name()));
    CHECK(fi_connect(client.ep, target.bytes.data(), nullptr, 0) == -FI_EOPBADSTATE);
}

TEST_CASE("a service is reached by its host and port, and a closed port refuses at once", "[connections]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const std::string service = free_service();
    Options options = connected;
    options.addr_format = GENERATE(+FI_FORMAT_UNSPEC, +FI_SOCKADDR_IN);
    const Info target = query(hints_for(options), "127.0.0.1", service.c_str());
    REQUIRE(target);
    Node early(options), client(options);
    OK(fi_connect(early.ep, target->dest_addr, nullptr, 0));
    CHECK(next_event(early).err == FI_ECONNREFUSED);

    options.host = "127.0.0.1";
    options.service = service.c_str();
    Server server(options);
    OK(fi_connect(client.ep, target->dest_addr, nullptr, 0));
    server.accept_next();
    CHECK(next_event(client).kind == FI_CONNECTED);
    CHECK(works(client, 0, server.node));
}

TEST_CASE("a passive endpoint may close once its request has been read", "[connections][threads]") {
    const bool closes_first = GENERATE(false, true);
    Server server;
    Node client(connected);
    OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
    const ConnectionEvent request = server.next_request();
    if (closes_first) OK(server.passive.close());
    server.node.replace_endpoint(server.node.open_endpoint(request.info.get()));
    if (!closes_first) OK(server.passive.close());
    CHECK(has_no_event(client));
    OK(fi_accept(server.node.ep, nullptr, 0));
    CHECK((next_event(client).kind == FI_CONNECTED && next_event(server.node).kind == FI_CONNECTED));
    CHECK(works(server.node, 0, client));
}

TEST_CASE("a passive endpoint that closes refuses the requests that were not read", "[connections]") {
    Server server;
    Node client(connected);
    OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
    fi_eq_cm_entry entry;
    uint32_t kind = 0;
    OK(fi_eq_sread(server.node.eq, &kind, &entry, sizeof entry, patience_ms, FI_PEEK));
    OK(server.passive.close());
    CHECK(next_event(client).err == FI_ECONNREFUSED);
    CHECK(has_no_event(server.node));
}

TEST_CASE("both ends hear of an acceptance that cannot reach its client", "[connections][threads]") {
    Server server;
    Node client(connected);
    OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
    const ConnectionEvent request = server.next_request();
    request.info->ep_attr->auth_key = reinterpret_cast<uint8_t*>(strdup("other"));
    request.info->ep_attr->auth_key_size = 5;
    server.node.replace_endpoint(server.node.open_endpoint(request.info.get()));
    OK(fi_accept(server.node.ep, nullptr, 0));
    CHECK(next_event(server.node).status == FI_SRD_STATUS_WRONG_JOB_KEY);
    CHECK(next_event(client).err == FI_ECONNREFUSED);
}

TEST_CASE("a server has its event before its client has", "[connections]") {
    Server server;
    for (int round = 0; round < 5; ++round) {
        Node client(connected);
        OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
        const Handle accepted = server.node.open_endpoint(server.next_request().info.get());
        OK(fi_accept(accepted, nullptr, 0));
        const auto is_connected = [](const Node& node) {
            fi_eq_cm_entry entry;
            uint32_t kind = 0;
            return fi_eq_read(node.eq, &kind, &entry, sizeof entry, 0) > 0 && kind == FI_CONNECTED;
        };
        until([&] { return is_connected(client); });
        CHECK(is_connected(server.node));
    }
}

TEST_CASE("requests beyond the backlog are refused", "[connections]") {
    Server server;
    int backlog = 1;
    OK(fi_control(server.passive.id(), FI_BACKLOG, &backlog));
    Node first(connected), second(connected), third(connected);
    OK(fi_connect(first.ep, server.name.bytes.data(), nullptr, 0));
    const ConnectionEvent request = server.next_request();
    OK(fi_connect(second.ep, server.name.bytes.data(), nullptr, 0));
    CHECK(next_event(second).err == FI_ECONNREFUSED);
    OK(fi_reject(server.passive, request.info->handle, nullptr, 0));
    OK(fi_connect(third.ep, server.name.bytes.data(), nullptr, 0));
    server.accept_next();
}

TEST_CASE_METHOD(Connected, "a connection that ends delivers what was sent, and cancels the other receives",
                 "[connections][threads]") {
    const bool closes = GENERATE(false, true);
    Buffer last = pattern(small), never_sent(small), own(small), in(small), late(small);
    server.node.receive(never_sent, 9);
    client.receive(own);
    OK(fi_tinject(client.ep, last.data(), last.size(), 0, 1));
    OK(closes ? client.ep.close() : fi_shutdown(client.ep, 0));
    if (!closes) {
        CHECK(client.result(&own).err == FI_ECANCELED);
        CHECK(next_event(client).kind == FI_SHUTDOWN);
        CHECK(fi_tinject(client.ep, last.data(), last.size(), 0, 1) == -FI_ENOTCONN);
        CHECK(fi_trecv(client.ep, own.data(), own.size(), nullptr, 0, 0, 0, &own) == -FI_ENOTCONN);
    }

    const ConnectionEvent event = next_event(server.node);
    CHECK((event.kind == FI_SHUTDOWN && event.subject == server.node.ep.id()));
    CHECK(server.node.result(&never_sent).err == FI_ECANCELED);
    server.node.receive(in, 1);
    server.node.done(&in);
    CHECK(in == last);
    server.node.receive(late, 1);
    CHECK(server.node.result(&late).err == FI_ECANCELED);
    CHECK(fi_tinject(server.node.ep, last.data(), last.size(), 0, 1) == -FI_ENOTCONN);
    CHECK((has_no_event(server.node) && has_no_event(client)));
}

TEST_CASE("an idle connection outlasts the timeout, and hears of a peer that dies or stops",
          "[connections][long]") {
    const Setting timeout("FI_SRD_TIMEOUT_MS", "400");
    const bool killed = GENERATE(true, false);
    Process peer(connected);
    Server server;
    peer.run(
        [name = server.name](Child& child) { OK(fi_connect(child.node.ep, name.bytes.data(), nullptr, 0)); });
    server.accept_next();
    if (killed) settle(600ms);
    CHECK(has_no_event(server.node));
    killed ? peer.kill() : peer.stop();
    CHECK(next_event(server.node).kind == FI_SHUTDOWN);
}

TEST_CASE("connections share a receive context", "[connections][shared contexts]") {
    Server server;
    Handle<fid_ep> shared;
    OK(fi_srx_context(server.node.domain, nullptr, shared.out(), nullptr));
    std::array<Node, 2> clients{Node(connected), Node(connected)};
    std::vector<Handle<fid_ep>> accepted;
    for (Node& client : clients) {
        OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
        accepted.push_back(server.node.open_endpoint(server.next_request().info.get(), {shared.id()}));
        OK(fi_accept(accepted.back(), nullptr, 0));
        REQUIRE((next_event(server.node).kind == FI_CONNECTED && next_event(client).kind == FI_CONNECTED));
    }
    Buffer out = pattern(medium), in(medium);
    OK(fi_trecv(shared, in.data(), in.size(), nullptr, 0, 0, 0, &in));
    OK(clients[0].ep.close());
    CHECK(next_event(server.node).kind == FI_SHUTDOWN);
    clients[1].send(out, 0);
    server.node.done(&in);
    CHECK(in == out);
}

TEST_CASE("connection calls out of turn are refused", "[connections][bad input]") {
    Server server;
    Node client(connected), connectionless;
    Name name;
    CHECK(fi_inject(client.ep, "x", 1, 0) == -FI_ENOTCONN);
    CHECK(fi_getpeer(client.ep, name.bytes.data(), &name.size) == -FI_ENOTCONN);
    CHECK(fi_shutdown(client.ep, 0) == -FI_ENOTCONN);
    CHECK(fi_accept(client.ep, nullptr, 0) == -FI_EOPBADSTATE);
    CHECK(fi_connect(client.ep, nullptr, nullptr, 0) == -FI_EINVAL);
    CHECK(fi_reject(server.passive, client.ep.id(), nullptr, 0) == -FI_EINVAL);
    CHECK(fi_close(server.node.eq.id()) == -FI_EBUSY);

    Handle<fid_pep> passive;
    CHECK(fi_passive_ep(connectionless.fabric, connectionless.info.get(), passive.out(), nullptr) ==
          -FI_EINVAL);
    OK(fi_passive_ep(client.fabric, client.info.get(), passive.out(), nullptr));
    CHECK(fi_listen(passive) == -FI_ENOEQ);
    Handle<fid_ep> unheard;
    OK(fi_endpoint(client.domain, client.info.get(), unheard.out(), nullptr));
    CHECK(fi_ep_bind(unheard, client.av.id(), 0) == -FI_EINVAL);
    OK(fi_ep_bind(unheard, client.cq.id(), FI_TRANSMIT | FI_RECV));
    CHECK(fi_connect(unheard, server.name.bytes.data(), nullptr, 0) == -FI_ENOEQ);

    OK(fi_connect(client.ep, server.name.bytes.data(), nullptr, 0));
    server.accept_next();
}
