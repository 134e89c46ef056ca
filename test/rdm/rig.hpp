// What it takes to run one part of the protocol alone: a link whose peer is the test, and a queue to report
// to.
#pragma once

#include <rdma/fi_domain.h>

#include "rdm/transfer.hpp"
#include "support/catch.hpp"
#include "support/node.hpp"

namespace srd::rdm {

using test::loopback_address;
using wire::Header;
using wire::Kind;
using Packet = std::vector<std::byte>;
using Packets = std::vector<Packet>;

template <class... Parts>
Packet packet(const Parts&... parts) {
    Packet bytes((sizeof parts + ... + 0));
    [[maybe_unused]] MutableBytes output = bytes;
    (put(output, parts), ...);
    return bytes;
}

Packet encode(const auto& head, Bytes payload = {}) {
    Packet bytes(head.size() + payload.size());
    MutableBytes output = bytes;
    head.write(output);
    put_bytes(output, payload);
    return bytes;
}

inline Header header_of(Bytes bytes) { return wire::expect<Header>(bytes); }
inline Bytes body_of(Bytes bytes) { return bytes.subspan(sizeof(Header)); }
template <class Body>
Body body_as(Bytes bytes) {
    bytes = body_of(bytes);
    return wire::expect<Body>(bytes);
}

inline Packet counting(std::size_t size) {
    Packet bytes(size);
    for (std::size_t index = 0; index < size; ++index) bytes[index] = static_cast<std::byte>(index % 251);
    return bytes;
}

struct FakeRegistrar final : Registrar {
    const char* name() const override { return "fake"; }
    bool pins() const override { return true; }
    SharedRegistration register_memory(MutableBytes memory, Rights) override {
        if (refuses) refuse(FI_ENOMEM, "the test says so");
        SharedRegistration registration = std::make_shared<Registration>(Registration{memory});
        last = registration;
        ++made;
        return registration;
    }
    void retire(const Registration&) override { ++retired; }

    std::weak_ptr<const Registration> last;
    unsigned made = 0, retired = 0;
    bool refuses = false;
};

struct FakeLink final : Link {
    MutableBytes make_room(std::size_t, std::size_t most, std::uintptr_t) override {
        room.resize(full || sent.size() >= capacity ? 0 : std::min(most, abilities_.packet_size));
        return room;
    }
    Handover commit(std::size_t size) override {
        sent.emplace_back(room.data(), room.data() + size);
        return handover;
    }
    bool borrows(const Slice& payload) const override { return payload.size >= least_loan; }
    void gather(std::size_t headers, const Slice& payload) override {
        sent.emplace_back(room.data(), room.data() + headers);
        sent.back().insert(sent.back().end(), payload.start, payload.start + payload.size);
        borrowed += payload.size;
    }
    bool recall(Ticket ticket) override {
        ++recalls;
        return recallable || delivered(ticket);
    }
    void ring_doorbell() override {}
    Ticket take_ticket(Urgency) override { return Ticket{sent.size()}; }
    bool delivered(Ticket ticket) override { return ticket <= Ticket{acknowledged}; }
    Registrar* registrar() const override { return pinning; }
    Window expose(const Slice& memory, Direction) override {
        return {reinterpret_cast<std::uint64_t>(memory.start), 7};
    }
    bool withdraw(const Window&, Direction) override { return withdrawable; }
    std::optional<FetchMethod> begin_fetch(std::size_t) override { return method; }
    bool start(const Rdma& rdma) override {
        copies.push_back(rdma);
        return true;
    }
    void close() override { closed = true; }
    bool leads_to(const Place&) const override { return !leads_elsewhere; }
    std::size_t path_capacity() const override { return capacity_of_path; }

    Abilities& can() { return abilities_; }
    void acknowledge_all() { acknowledged = sent.size(); }

    Packet room;
    std::vector<Packet> sent, incoming;
    std::vector<Rdma> copies;
    Handover handover = Handover::staged;
    FetchMethod method = FetchMethod::read;
    Registrar* pinning = nullptr;
    std::size_t capacity = SIZE_MAX, least_loan = SIZE_MAX, borrowed = 0, acknowledged = 0, recalls = 0;
    std::size_t capacity_of_path = 0;
    bool leads_elsewhere = false;
    bool closed = false, advanced = false, full = false, recallable = true, withdrawable = true;
};

struct Outcome {
    void* context;
    Status status = Status::ok;
    int error = 0;

    bool operator==(const Outcome&) const = default;
};
using Outcomes = std::vector<Outcome>;

inline Outcome failure(void* context, Status status) { return {context, status, describe(status).error}; }
inline Outcome cancellation(void* context) { return {context, Status::ok, FI_ECANCELED}; }

// An endpoint's surroundings, with one peer.
struct Rig {
    Rig() {
        peers.attach(addresses);
        context.deferred = &deferred;
        context.reporter.bind({.addresses = &addresses, .transmit_queue = &queue, .receive_queue = &queue},
                              [] { return 0; });
    }

    // Those since the last call.
    Outcomes outcomes() {
        Outcomes all;
        while (!queue.empty()) {
            last = queue.front().entry;
            Failure why;
            if (queue.front().failed())
                why = queue.pop_failure().value_or(std::pair<Completion, Failure>()).second;
            else
                queue.pop();
            all.push_back({last.op_context, why.status, why.error});
        }
        return all;
    }
    void run_deferred() {
        for (const Deferred::Job& job : deferred.take()) job();
    }
    // Its context is the buffer's address.
    static Request request(std::uint64_t kind, Packet& buffer, std::uint64_t flags = 0,
                           const MemoryOwner* owner = nullptr) {
        Request request{.kind = kind, .flags = flags | FI_COMPLETION, .context = &buffer};
        request.buffers.add({buffer.data(), buffer.size(), owner});
        return request;
    }

    Settings settings;
    Alarm alarm;
    Deferred deferred;
    Waiter waiter{false};
    CompletionQueue queue{waiter};
    fi_cq_tagged_entry last{};
    AddressTable addresses;
    PeerTable peers;
    Context context{settings, peers, alarm};
    FakeRegistrar registrar;
    FakeLink link;
    Peer peer{loopback_address(1), addresses.insert(loopback_address(1))};
};

// And the two parts that the others are built on.
struct ChannelRig : Rig {
    Channel channel{context, peer, link};
    Transfers::Table table;
    Transfers transfers{table, channel};
};

}  // namespace srd::rdm
