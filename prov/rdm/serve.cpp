// The target's side of RMA and atomics. The AH rule, and key, range and right, are checked before any byte
// moves.
#include "rdm/endpoint.hpp"

namespace srd::rdm {
namespace {

// An operation counts once, however many of its ranges share a counter.
[[gnu::noinline]] void tell_observers(const RegionTable& regions, const RemoteRanges& ranges,
                                      Deferred& deferred) {
    InlineVector<WriteObserver*, wire::max_ranges> told;
    for (const RemoteRange& range : ranges) {
        const Region* region = regions.find(range.key);
        WriteObserver* observer = region ? region->observer : nullptr;
        if (!observer || std::find(told.begin(), told.end(), observer) != told.end()) continue;
        observer->on_remote_write(deferred);
        told.push_back(observer);
    }
}

}  // namespace

// A peer's request, decoded and judged. One that is refused has no buffers.
struct Endpoint::Admitted {
    PoolId initiator = PoolId::none;
    Status status = Status::ok;
    std::uint64_t length = 0;
    Request request;
    RemoteRanges ranges;
};

[[gnu::always_inline]] inline Endpoint::Admitted Endpoint::admit(Channel& channel, wire::Header header,
                                                                 Bytes& body, std::uint64_t kind,
                                                                 std::uint64_t access) {
    const bool express = header.flags & wire::express;
    wire::require(!express || (channel.express && header.kind != wire::Kind::read),
                  "a request cannot be express");
    Admitted admitted;
    if (!express) admitted.initiator = wire::expect<PoolId>(body);
    admitted.request.kind = kind;
    if (header.flags & wire::has_data) {
        admitted.request.flags = FI_REMOTE_CQ_DATA;
        admitted.request.data = wire::expect<std::uint64_t>(body);
    }
    const unsigned count = express ? 1 : wire::Access::unpack(header.detail).ranges;
    wire::require(count <= wire::max_ranges, "a request has too many ranges");
    for (unsigned index = 0; index < count; ++index) {
        const auto range = wire::expect<RemoteRange>(body);
        wire::require(!__builtin_add_overflow(admitted.length, range.length, &admitted.length),
                      "a request's length wraps");
        admitted.ranges.push_back(range);
        const Region* region = regions_.find(range.key);
        if (const auto memory = region ? region->resolve(range, access) : std::nullopt)
            admitted.request.buffers.add(memory->start, memory->size, memory->owner);
        else
            admitted.status = Status::remote_access;
    }
    admitted.request.buffers.find_accelerator();
    if (settings_.strict_ah && !channel.peer.inserted()) admitted.status = Status::unknown_peer;
    if (admitted.status != Status::ok) admitted.request.buffers = {};
    return admitted;
}

void Endpoint::on_write(Channel& channel, const wire::Header& header, Bytes body) {
    const Admitted write = admit(channel, header, body, FI_RMA | FI_REMOTE_WRITE, FI_REMOTE_WRITE);
    if (header.flags & wire::rendezvous) {
        const auto window = wire::expect<Window>(body);
        if (write.status != Status::ok) return send_done(channel, write.initiator, write.status);
        Operation& sink = begin_serving(Role::serve_write, channel, write);
        sink.remote = window;
        return begin_fetch(channel, sink);
    }
    wire::require(write.length <= wire::max_eager_size, "a write is too long to come unasked");
    if (body.size() != write.length)
        return accept_payload(channel, begin_serving(Role::serve_write, channel, write), body);
    send_done(channel, write.initiator, land(write, body, channel.peer));
}

void Endpoint::on_express_write(Channel& channel, wire::Header header, Bytes body) {
    header.flags |= wire::express;  // already so, but the compiler can now cut admit() down
    const Admitted write = admit(channel, header, body, FI_RMA | FI_REMOTE_WRITE, FI_REMOTE_WRITE);
    wire::require(body.size() == write.length, "an express write is not whole");
    answer(channel, land(write, body, channel.peer));
}

// For a write that came in one packet.
[[gnu::always_inline]] inline Status Endpoint::land(const Admitted& write, Bytes payload, const Peer& from) {
    if (write.status != Status::ok) return write.status;
    // Programs poll the last bytes of a small write to learn that the rest has come.
    const Buffers& target = write.request.buffers;
    const bool ordered = payload.size() <= wire::max_ordered_write_size;
    if (ordered && target.is_plain()) [[likely]]
        copy_ascending(target.start(), payload);
    else if (!(ordered ? target.write_ascending(payload) : target.write(0, payload)))
        return Status::remote_access;
    report_served(write.request, write.ranges, true, from);
    return Status::ok;
}

void Endpoint::on_read(Channel& channel, const wire::Header& header, Bytes body) {
    const Admitted read = admit(channel, header, body, FI_RMA | FI_REMOTE_READ, FI_REMOTE_READ);
    if (read.status != Status::ok || read.length == 0) {
        if (read.status == Status::ok) report_served(read.request, read.ranges, false, channel.peer);
        return send_done(channel, read.initiator, read.status);
    }
    Operation& source = begin_serving(Role::serve_read, channel, read);
    if (source.length > wire::max_eager_size) source.exposed = expose_source(channel, source);
    if (source.exposed)
        return reply(channel, {wire::Kind::offer},
                     wire::Offer{source.partner, operations_.id_of(source), source.exposed});
    source.stage = Stage::pushing;
    source.end = source.length;
    channel.pushes.push_back(source);
    pump(channel);
}

void Endpoint::on_atomic(Channel& channel, wire::Header header, Bytes body) {
    const wire::Access detail = wire::Access::unpack(header.detail);
    const Atomic atomic{detail.datatype, detail.op};
    const bool fetching = header.flags & wire::fetching;
    wire::require(atomic.valid(!fetching           ? AtomicForm::base
                               : atomic.compares() ? AtomicForm::compare
                                                   : AtomicForm::fetch),
                  "an atomic is of no known kind");
    const std::uint64_t access = (fetching ? FI_REMOTE_READ : 0) | (atomic.modifies() ? FI_REMOTE_WRITE : 0);
    const Admitted admitted =
        admit(channel, header, body, FI_ATOMIC | (fetching ? FI_REMOTE_READ : FI_REMOTE_WRITE), access);
    const std::size_t length = admitted.length;
    wire::require(
        length <= wire::max_atomic_size && body.size() == length * (atomic.modifies() + atomic.compares()),
        "an atomic has a wrong length");
    const auto end = [&](Status status, Bytes fetched = {}) {
        if (header.flags & wire::express) return answer(channel, status, fetched);
        send_done(channel, admitted.initiator, status, fetched);
    };
    if (admitted.status != Status::ok) return end(admitted.status);

    const Buffers& targets = admitted.request.buffers;
    for (const Buffers::Part& part : targets.parts()) {
        wire::require(part.size % atomic.element_size() == 0, "an atomic has part of an element");
        if (reinterpret_cast<std::uintptr_t>(part.start) % atomic.alignment() != 0)
            return end(Status::remote_access);
    }
    alignas(std::max_align_t) std::array<std::byte, wire::max_atomic_size> old_values;
    if (!atomic.apply(targets, body, old_values)) return end(Status::remote_access);
    report_served(admitted.request, admitted.ranges, atomic.modifies(), channel.peer);
    end(Status::ok, Bytes(old_values).first(fetching ? length : 0));
}

Operation& Endpoint::begin_serving(Role role, Channel& channel, const Admitted& admitted) {
    Operation& operation = operations_.create(role, Stage::announced, admitted.request);
    operation.status = admitted.status;
    operation.length = admitted.length;
    operation.partner = admitted.initiator;
    operation.ranges = admitted.ranges;
    join(operation, channel);
    channel.credit.hold(0);
    return operation;
}

void Endpoint::report_served(const Request& request, const RemoteRanges& ranges, bool modified,
                             const Peer& from) {
    reporter_.served(request, request.buffers.size(), from);
    if (modified && regions_.any_observed()) tell_observers(regions_, ranges, *deferred_);
}

}  // namespace srd::rdm
