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

AtomicForm form_of(const wire::Header& atomic) {
    return !(atomic.flags & wire::fetching)             ? AtomicForm::base
           : wire::Access::atomic_of(atomic).compares() ? AtomicForm::compare
                                                        : AtomicForm::fetch;
}

bool suits(Atomic atomic, std::size_t length, Bytes inputs) {
    return length <= wire::max_atomic_size &&
           inputs.size() == length * (atomic.modifies() + atomic.compares());
}

}  // namespace

const Region* RegionLookup::find_anew(const RemoteRange& range, std::uint64_t rights) {
    removals_ = table_.removals();  // first, since another thread may remove this very one
    key_ = range.key;
    last_ = table_.find(key_);
    if (last_ && last_->job_key && *last_->job_key != job_key_) last_ = nullptr;
    if (!last_ || !last_->mapping || last_->mapping->passed()) return last_;
    const Region* const region = std::exchange(last_, nullptr);  // so that the next access is checked too
    const std::optional<Slice> part = region->resolve(range, rights);
    const Touch touch = rights & FI_REMOTE_WRITE ? Touch::write : Touch::read;
    return part && region->mapping->admits(part->bytes(), touch) ? region : nullptr;
}

bool Target::is_refused_as_stranger() const {
    const Context& context = channel().context();
    const Peer& peer = channel().peer();
    if (!peer.inserted()) return context.settings.strict_ah || context.guards_regions;
    // Anybody can claim an address that has no qkey.
    return peer.address.qkey == Address::any_qkey && !channel().link().leads_to(peer.address.place());
}

Report Target::Authorized::report() const {
    const std::uint64_t kind = (access.kind == wire::Kind::atomic ? FI_ATOMIC : FI_RMA) |
                               (gives_bytes(access) ? FI_REMOTE_READ : FI_REMOTE_WRITE);
    return {.kind = kind,
            .flags = access.flags & wire::has_data ? FI_REMOTE_CQ_DATA : 0,
            .length = access.length,
            .data = access.data};
}

Target::Authorized Target::authorize(const wire::Header& header, Bytes& body) {
    if (channel().context().reporter.is_too_early(header.flags & wire::has_data)) throw wire::NotNow{};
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
        const auto memory = region ? region->resolve(range, rights) : std::nullopt;
        if (!memory) {
            request.status = Status::remote_access;
            break;
        }
        request.buffers.add(*memory);
        // Of a peer that maps it, we could not count loads and stores, or notice that another process has
        // removed it.
        if (region->heap && !channel().context().reporter.counts_served() && !channel().context().mirror)
            channel().link().grant(range.key, *region);
    }
    request.buffers.find_accelerator();
    if (request.status == Status::ok && !channel().context().may_call_drivers &&
        request.buffers.need_driver())
        request.status = Status::unsupported;
    if (request.status != Status::ok) [[unlikely]]
        request.buffers = {};
    if (request.status != Status::ok || gives_bytes(request.access)) channel().reserve_answer();
    if (header.flags & wire::has_data) wire::or_come_again([this] { channel().context().reporter.admit(); });
    return request;
}

void Target::report(const Report& report, const wire::Ranges& ranges, bool changed) {
    channel().context().reporter.served(report, channel().peer());
    if (changed && regions_.table().any_observed()) tell_observers(ranges);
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

// Takes one range off `body`. Empty unless that is granted, and is plain memory that nobody watches.
[[gnu::always_inline]] inline MutableBytes Target::find_usual(Bytes& body, std::uint64_t rights) const {
    const auto range = wire::expect<RemoteRange>(body);
    const Region* const region = regions_.recall(range.key);
    if (!region || region->heap || region->observer || (region->owner && region->owner->accelerator) ||
        !channel().peer().inserted() || channel().context().guards_regions || channel().context().mirror)
        return {};
    return region->resolve(range, rights).value_or(Slice{}).bytes();
}

bool Target::try_write(wire::Header header, Bytes body) {
    if (header.flags != 0 || header.detail != wire::Access::detail(1)) return false;
    const MutableBytes target = find_usual(body, FI_REMOTE_WRITE);
    if (target.empty() || target.size() != body.size() || body.size() > wire::max_ordered_write_size)
        return false;
    copy_ascending(target.data(), body);
    answer(header.number, Status::ok);
    channel().context().reporter.served({.kind = FI_REMOTE_WRITE}, channel().peer());
    return true;
}

bool Target::try_atomic(wire::Header header, Bytes body) {
    const Atomic atomic = wire::Access::atomic_of(header);
    const bool fetching = header.flags & wire::fetching;
    if ((header.flags & ~wire::fetching) || header.detail != wire::Access::detail(1, atomic) ||
        !atomic.valid(form_of(header)) || !channel().can_reply_at_once())
        return false;
    const MutableBytes target =
        find_usual(body, (fetching ? FI_REMOTE_READ : 0) | (atomic.modifies() ? FI_REMOTE_WRITE : 0));
    if (target.empty() || !atomic.is_in_words(target) || !suits(atomic, target.size(), body)) return false;
    std::array<std::byte, wire::max_atomic_size> storage;
    const MutableBytes old_values(storage.data(), fetching ? target.size() : 0);
    atomic.apply_in_words(target, body, body.last(atomic.compares() ? target.size() : 0), old_values);
    answer(header.number, Status::ok, old_values);
    channel().context().reporter.served({.kind = fetching ? FI_REMOTE_READ : FI_REMOTE_WRITE},
                                        channel().peer());
    return true;
}

void Target::on_write(const wire::Header& header, Bytes body) {
    const Authorized write = authorize(header, body);
    if ((header.flags & wire::rendezvous) || body.size() != write.access.length)
        return begin_long_write(write, body);
    if (write.status != Status::ok) return answer(header.number, write.status);
    // Programs poll the last bytes of a small write to learn that the rest has come.
    const bool ordered = body.size() <= wire::max_ordered_write_size;
    if (!(ordered ? write.buffers.write_ascending(body) : write.buffers.write(0, body)))
        return answer(header.number, Status::remote_access);
    report(write.report(), write.access.ranges, true);
    answer(header.number, Status::ok);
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
    const Authorized read = authorize(header, body);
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

void Target::on_atomic(const wire::Header& header, Bytes body) {
    const Authorized request = authorize(header, body);
    const Atomic atomic = request.access.atomic;
    const bool fetching = header.flags & wire::fetching;
    const std::size_t length = request.access.length;
    wire::require(atomic.valid(form_of(header)), "an atomic is of no known kind");
    wire::require(suits(atomic, length, body), "an atomic has a wrong length");
    if (request.status != Status::ok) return answer(header.number, request.status);

    const Buffers& targets = request.buffers;
    for (const Slice& part : targets.parts()) {
        wire::require(part.size % atomic.element_size() == 0, "an atomic has part of an element");
        if (reinterpret_cast<std::uintptr_t>(part.start) % atomic.alignment() != 0)
            return answer(header.number, Status::remote_access);
    }
    alignas(std::max_align_t) std::array<std::byte, wire::max_atomic_size> old_values;
    if (const Status status = atomic.apply(targets, body, old_values); status != Status::ok) {
        if (status == Status::receiver_not_ready) throw wire::NotNow{};  // so that only this peer waits
        return answer(header.number, status);
    }
    answer(header.number, Status::ok, Bytes(old_values).first(fetching ? length : 0));
    report(request.report(), request.access.ranges, atomic.modifies());
}

}  // namespace srd::rdm
