#include "rdm/target.hpp"

#include "rdm/assembly.hpp"
#include "rdm/rendezvous.hpp"

namespace srd::rdm {
namespace {

bool gives_bytes(const wire::Access& access) {
    return access.kind == wire::Kind::read ||
           (access.kind == wire::Kind::atomic && (access.flags & wire::fetching));
}

bool changes_bytes(const wire::Access& access) {
    return access.kind == wire::Kind::write ||
           (access.kind == wire::Kind::atomic && access.atomic.modifies());
}

}  // namespace

const Region* RegionLookup::find_anew(std::uint64_t address, std::uint64_t length, std::uint64_t key,
                                      std::uint64_t rights) {
    removals_ = table_.removals();  // first, since another thread may remove this very one
    key_ = key;
    last_ = table_.find(key);
    if (!last_ || !last_->mapping || last_->mapping->passed()) return last_;
    const Region* const region = std::exchange(last_, nullptr);  // so that the next access is checked too
    const std::optional<Slice> part = region->resolve({address, length, key}, rights);
    const Touch touch = rights & FI_REMOTE_WRITE ? Touch::write : Touch::read;
    return part && region->mapping->admits(part->bytes(), touch) ? region : nullptr;
}

bool Target::is_refused_as_stranger() const {
    const Context& context = channel().context();
    const Peer& peer = channel().peer();
    if (!peer.inserted()) return context.settings.strict_ah || context.guards_regions;
    // Anybody can claim an address that has no qkey.
    return peer.address.qkey == Address::any_qkey && channel().link().abilities().leads_elsewhere;
}

void Target::admit_entry() {
    wire::or_come_again([this] { channel().context().reporter.admit(); });
}

[[gnu::always_inline]] inline Report Target::Authorized::report() const {
    const std::uint64_t kind = (access.kind == wire::Kind::atomic ? FI_ATOMIC : FI_RMA) |
                               (gives_bytes(access) ? FI_REMOTE_READ : FI_REMOTE_WRITE);
    return {.kind = kind,
            .flags = access.flags & wire::has_data ? FI_REMOTE_CQ_DATA : 0,
            .length = access.length,
            .data = access.data};
}

[[gnu::always_inline]] inline Target::Authorized Target::authorize(const wire::Header& header, Bytes& body) {
    Authorized request{wire::Access::read(header, body), Status::ok, Buffers()};
    const std::uint64_t rights = (gives_bytes(request.access) ? FI_REMOTE_READ : 0) |
                                 (changes_bytes(request.access) ? FI_REMOTE_WRITE : 0);
    // First, since finding a region can fault its pages in.
    const bool refused =
        (!channel().peer().inserted() || channel().context().guards_regions) && is_refused_as_stranger();
    if (refused) [[unlikely]]
        request.status = Status::unknown_peer;
    for (std::size_t index = 0; index < request.access.ranges.size() && !refused; ++index) {
        const RemoteRange range = request.access.ranges[index];
        const Region* region = regions_.find(range, rights);
        if (const auto memory = region ? region->resolve(range, rights) : std::nullopt) [[likely]]
            request.buffers.add(*memory);
        else
            request.status = Status::remote_access;
    }
    if (request.status != Status::ok) [[unlikely]]
        request.buffers = {};
    if (request.status != Status::ok || gives_bytes(request.access)) channel().reserve_answer();
    request.buffers.find_accelerator();
    if (header.flags & wire::has_data) admit_entry();
    return request;
}

[[gnu::always_inline]] inline void Target::report(const Report& report, const wire::Ranges& ranges,
                                                  bool changed) {
    channel().context().reporter.served(report, channel().peer());
    if (changed && regions_.table().any_observed()) tell_observers(wire::Ranges(ranges));
}

// An operation counts once, however many of its ranges share a counter.
void Target::tell_observers(const wire::Ranges& written) {
    InlineVector<WriteObserver*, wire::max_ranges> told;
    for (const RemoteRange& range : written) {
        const Region* region = regions_.table().find(range.key);
        WriteObserver* observer = region ? region->observer : nullptr;
        if (!observer || std::find(told.begin(), told.end(), observer) != told.end()) continue;
        observer->on_remote_write(*channel().context().deferred);
        told.push_back(observer);
    }
}

[[gnu::always_inline]] inline void Target::answer(std::uint32_t request, Status status, Bytes fetched) {
    if (status != Status::ok || !fetched.empty()) {
        owes_answer_ = false;  // this one says that too
        return channel().reply(wire::Answer{request}, status, fetched);
    }
    last_success_ = request;
    if (!std::exchange(owes_answer_, true)) channel().wake();
}

template <class Kind>
Kind& Target::open(const Authorized& request, std::optional<std::uint32_t> to_answer) {
    const Served client{*this, changes_bytes(request.access) ? request.access.ranges : wire::Ranges(),
                        to_answer};
    channel().reserve_replies();
    wire::or_come_again([this] { transfers_.reserve(); });
    Kind& transfer = transfers_.open<Kind>(request.report(), request.buffers, client);
    channel().hold_credit();
    return transfer;
}

void Target::Served::finish(const Report& report, Status status) const {
    if (status == Status::ok) target.report(report, written, true);
    if (to_answer) target.answer(*to_answer, wire::for_peer(status));
    target.channel().release_credit();
}

[[gnu::always_inline]] inline void Target::write(const Authorized& request, Bytes body) {
    if (request.status != Status::ok) [[unlikely]]
        return answer(request.access.number, request.status);
    // Programs poll the last bytes of a small write to learn that the rest has come.
    const bool ordered = body.size() <= wire::max_ordered_write_size;
    if (ordered && request.buffers.is_plain()) [[likely]]
        copy_ascending(request.buffers.start(), body);
    else if (const Buffers target = request.buffers;
             !(ordered ? target.write_ascending(body) : target.write(0, body)))
        return answer(request.access.number, Status::remote_access);
    report(request.report(), request.access.ranges, true);
    answer(request.access.number, Status::ok);
}

// The usual case is spelt out, so that the compiler can cut a copy of write() down to it.
bool Target::try_write(Bytes packet) {
    Bytes body = packet;
    const auto header = wire::expect<wire::Header>(body);
    const wire::Header usual = wire::Access::with_one_range({wire::Kind::write, 0, 0, header.number});
    if (header.flags != usual.flags || header.detail != usual.detail) return false;
    const Authorized request = authorize(usual, body);
    if (body.size() != request.access.length) return false;
    write(request, body);
    return true;
}

void Target::on_write(const wire::Header& header, Bytes body) {
    const Authorized request =
        authorize({wire::Kind::write, header.flags, header.detail, header.number}, body);
    if ((header.flags & wire::rendezvous) || body.size() != request.access.length)
        return begin_long_write(request, body);
    write(request, body);
}

void Target::begin_long_write(const Authorized& write, Bytes payload) {
    const wire::Access& access = write.access;
    if (access.flags & wire::rendezvous) {
        if (write.status != Status::ok) return channel().reply(wire::Done{access.initiator}, write.status);
        return open<Sink>(write).begin(access.initiator, access.window);
    }
    wire::require(payload.size() < access.length && access.length <= wire::max_eager_size,
                  "a write has a wrong length");
    channel().expect_segments(access.length - payload.size());
    open<Assembly>(write, access.number).begin(payload, write.status);
}

void Target::on_read(const wire::Header& header, Bytes body) {
    const Authorized read = authorize({wire::Kind::read, header.flags, header.detail, header.number}, body);
    const wire::Access& access = read.access;
    const bool is_long = access.flags & wire::rendezvous;
    wire::require(is_long == (access.length > wire::max_short_read_size), "a read has a wrong length");
    if (is_long) {
        if (read.status != Status::ok) return channel().reply(wire::Done{access.initiator}, read.status);
        return open<Source>(read).serve(access.initiator);
    }
    if (read.status != Status::ok) return answer(access.number, read.status);
    std::array<std::byte, wire::max_short_read_size> storage;
    const MutableBytes bytes(storage.data(), access.length);
    if (!read.buffers.read(0, bytes)) return answer(access.number, Status::remote_access);
    report(read.report(), access.ranges, false);
    answer(access.number, Status::ok, bytes);
}

[[gnu::always_inline]] inline void Target::update(const wire::Header& header, Bytes body) {
    const Authorized request = authorize(header, body);
    const Atomic atomic = request.access.atomic;
    const bool fetching = header.flags & wire::fetching;
    wire::require(atomic.valid(!fetching           ? AtomicForm::base
                               : atomic.compares() ? AtomicForm::compare
                                                   : AtomicForm::fetch),
                  "an atomic is of no known kind");
    const std::size_t length = request.access.length;
    wire::require(
        length <= wire::max_atomic_size && body.size() == length * (atomic.modifies() + atomic.compares()),
        "an atomic has a wrong length");
    if (request.status != Status::ok) return answer(header.number, request.status);

    const Buffers targets = request.buffers;
    for (const Slice& part : targets.parts()) {
        wire::require(part.size % atomic.element_size() == 0, "an atomic has part of an element");
        if (reinterpret_cast<std::uintptr_t>(part.start) % atomic.alignment() != 0)
            return answer(header.number, Status::remote_access);
    }
    alignas(std::max_align_t) std::array<std::byte, wire::max_atomic_size> old_values;
    if (const Status status = atomic.apply(targets, body, old_values); status != Status::ok) {
        if (status == Status::receiver_not_ready) throw wire::NoMemory{};  // so that only this peer waits
        return answer(header.number, status);
    }
    answer(header.number, Status::ok, Bytes(old_values).first(fetching ? length : 0));
    report(request.report(), request.access.ranges, atomic.modifies());
}

// As in try_write().
void Target::on_atomic(const wire::Header& header, Bytes body) {
    const wire::Header usual = wire::Access::with_one_range(
        {wire::Kind::atomic, std::uint8_t(header.flags & wire::fetching), header.detail, header.number});
    if (header.flags == usual.flags && header.detail == usual.detail) [[likely]]
        return update(usual, body);
    update({wire::Kind::atomic, header.flags, header.detail, header.number}, body);
}

}  // namespace srd::rdm
