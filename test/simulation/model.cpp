#include "simulation/model.hpp"

#include <rdma/fi_domain.h>

#include <iostream>

#include "simulation/history.hpp"

namespace srd::test {
namespace {

using Kind = Operation::Kind;
using Outcome = Record::Outcome;

constexpr std::uint64_t counter_key = 1;
constexpr std::uint64_t first_key = 2;
constexpr std::uint64_t one = 1;
// Beyond the time-out, for an operation on a dead peer to end.
constexpr Duration grace = 2s;
// The spare room that its pools keep.
constexpr std::ptrdiff_t idle_bytes = 3 * MiB;

// No two operations, and no two offsets, have the same bytes.
std::vector<std::byte> payload(std::size_t id, std::size_t size) {
    std::vector<std::byte> bytes(round_up(size, sizeof(std::uint64_t)));
    std::uint64_t word = scramble(id);
    for (MutableBytes rest = bytes; !rest.empty(); word += 0x0123456789abcdef) put(rest, word);
    bytes.resize(size);
    return bytes;
}

fi_addr_t index_of(const Process* peer, const Process& at) {
    return peer ? at.host->addresses.index_of(peer->address) : FI_ADDR_UNSPEC;
}

// Whether its target may have refused it for want of an address vector entry.
bool came_from_stranger(const Record& record) {
    return record.is_access() && record.peer->absence_of(*record.owner).end > record.id;
}

// Whether a region was closed under it, at either end.
bool lost_memory(const Record& record) {
    const auto lost = [](const Record* side) {
        return side && side->local.revoked() && !(side->flags & FI_INJECT);
    };
    return lost(&record) || lost(record.match) || record.remote.revoked();
}

}  // namespace

// Processes.

Process& Model::start(const Address& address, std::size_t mtu, const Settings& settings) {
    Process& process = processes_.emplace_back(Process{processes_.size(), address});
    note(concat("process ", process.number, " starts at ", to_string(address.place()), " with MTU ", mtu));
    process.host = std::make_unique<SimulatedHost>(simulation_, address, mtu, settings);
    process.host->on_completion = std::bind_front(&Model::on_completion, this, std::ref(process));
    process.host->regions.add(
        {std::as_writable_bytes(std::span(&process.counter, 1)), 0, FI_REMOTE_READ | FI_REMOTE_WRITE},
        counter_key);
    for (Process& other : processes_) {
        process.host->addresses.insert(other.address);
        if (other.host && &other != &process) other.host->addresses.insert(address);
    }
    return process;
}

void Model::kill(Process& process) {
    process.host->report_completions();
    process.killed = true;
    end(process);
}

void Model::close(Process& process, std::function<void()> then) {
    process.host->report_completions();
    note(concat("process ", process.number, " begins to close"));
    process.closing = true;
    process.host->close([this, &process, then = std::move(then)] {
        on_closed(process);
        then();
    });
}

// Closing stands for the completions of its injects.
void Model::on_closed(Process& process) {
    for (Record& record : records_) {
        if (record.owner != &process || record.outcome != Outcome::pending || !(record.flags & FI_INJECT))
            continue;
        const bool excused = excuses_.cover(record) || came_from_stranger(record) || lost_memory(record);
        record.outcome = excused ? Outcome::abandoned : Outcome::succeeded;
    }
    end(process);
}

void Model::end(Process& process) {
    note(concat("process ", process.number, " ends"));
    const Stats& stats = process.host->endpoint.stats();
    if (stats.protocol_violations > 0)
        throw Objection(concat("process ", process.number, " saw a peer break the protocol"));
    tally_.failed_allocations += process.host->memory.failures();
    tally_.resends += stats.udp_resends;
    tally_.duplicates += stats.udp_duplicates;
    process.host.reset();
    process.died_at = simulation_.now();
}

// The program's calls.

// Its index may come to mean another peer, so no receive is left that names it.
void Model::remove_address(Process& process, const Process& peer) {
    if (!process.can_call() || !process.knows(peer)) return;
    cancel_receives(
        [&](const Record& receive) { return receive.owner == &process && receive.peer == &peer; });
    process.host->report_completions();
    note(concat("process ", process.number, " removes ", peer.number));
    process.host->addresses.remove(index_of(&peer, process));
    process.absences[&peer] = {records_.size(), Process::Absence::lasting};
    process.host->wake();
}

void Model::insert_address(Process& process, const Process& peer) {
    if (!process.can_call() || process.knows(peer)) return;
    process.host->report_completions();
    note(concat("process ", process.number, " inserts ", peer.number));
    process.host->addresses.insert(peer.address);
    process.absences[&peer].end = records_.size();
}

void Model::post(const Operation& operation) {
    Record& record = records_.emplace_back(Record{operation, records_.size(), simulation_.now()});
    if (verbose_)
        note(concat(record.describe(), " is posted with flags ", record.flags, ", tag ", record.tag));
    const rdm::RemoteRequest request = request_for(record);
    SimulatedHost& host = *record.owner->host;
    record.earlier_wants = host.memory.failures();
    try {
        const HostMemory::Use use(&host.memory);
        if (record.kind == Kind::receive)
            host.endpoint.receive(request);
        else if (!(record.kind == Kind::send ? host.endpoint.send(request) : host.endpoint.access(request)))
            record.outcome = Outcome::refused;
    } catch (const std::bad_alloc&) {
        record.outcome = Outcome::refused;
    }
    if (record.outcome == Outcome::refused) {
        if (verbose_) note(record.describe() + " is refused");
        record.require(host.memory.failures() > record.earlier_wants,
                       "was refused although there was memory");
    }
    if (record.outcome == Outcome::refused || (record.flags & FI_INJECT)) record.local.wipe();
    host.wake();
}

void Model::receive_everything(Process& process, std::size_t size) {
    for (const bool tagged : {false, true}) {
        post({Kind::receive, &process, nullptr, size, FI_COMPLETION, tagged, 0, tagged ? UINT64_MAX : 0});
        records_.back().renewed = true;
    }
}

// Gives the record its memory.
rdm::RemoteRequest Model::request_for(Record& record) {
    const bool is_source = record.is_source();
    record.local.bytes = is_source ? payload(record.id, record.size) : std::vector<std::byte>(record.size);
    rdm::RemoteRequest request{{.flags = record.flags | (is_source ? FI_REMOTE_CQ_DATA : 0),
                                .peer = index_of(record.peer, *record.owner),
                                .context = &record,
                                .tag = record.tag,
                                .ignore = record.ignore,
                                .data = is_source ? record.id : 0}};
    request.buffers.add({record.local.bytes.data(), record.size, &record.local.region});
    if (!record.is_access()) {
        request.kind = (record.tagged ? FI_TAGGED : FI_MSG) | (is_source ? FI_SEND : FI_RECV);
    } else if (record.kind == Kind::fetch_add) {
        request.kind = FI_ATOMIC | FI_READ;
        request.atomic = {FI_UINT64, FI_SUM};
        request.buffers = {&one, sizeof one};
        request.results = {&record.fetched, sizeof record.fetched};
        request.ranges.push_back({0, sizeof one, counter_key});
    } else {
        request.kind = FI_RMA | (is_source ? FI_WRITE : FI_READ);
        Memory& remote = record.remote;
        remote.bytes = is_source ? std::vector<std::byte>(record.size) : payload(record.id, record.size);
        const std::uint64_t key = first_key + record.id;
        if (record.peer->host)
            record.peer->host->regions.add(
                {remote.bytes, 0, is_source ? FI_REMOTE_WRITE : FI_REMOTE_READ, &remote.region}, key);
        request.ranges.push_back({0, record.size, key});
    }
    return request;
}

void Model::cancel(std::size_t id) {
    Record& record = records_[id];
    if (!record.owner->can_call() || record.outcome != Outcome::pending) return;
    SimulatedHost& host = *record.owner->host;
    if (!host.call("cancel", [&] { return host.endpoint.cancel(&record); })) return;
    record.cancelling = true;
    host.report_completions();
    record.require(record.outcome == Outcome::cancelled, "was cancelled without an entry that says so");
}

// By id, since a completion may post another.
void Model::cancel_receives(const std::function<bool(const Record&)>& which) {
    for (std::size_t id = 0; id < records_.size(); ++id) {
        if (records_[id].kind == Kind::receive && which(records_[id])) cancel(id);
    }
}

bool Model::close_region(std::size_t id, Side side) {
    Record& record = records_[id];
    Memory& memory = side == Side::local ? record.local : record.remote;
    if (memory.bytes.empty() || memory.state == Memory::State::closed) return true;
    Process& process = side == Side::local ? *record.owner : *record.peer;
    if (!process.can_call()) return !process.open() || !memory.revoked();
    SimulatedHost& host = *process.host;
    host.report_completions();
    if (verbose_) note(concat(record.describe(), " loses its region at process ", process.number));
    if (side == Side::remote && !memory.revoked()) host.regions.remove(first_key + id);
    memory.state = Memory::State::closing;
    if (!host.call("revoke", [&] { return host.endpoint.revoke(memory.region); })) return false;
    host.report_completions();
    memory.state = Memory::State::closed;
    memory.wipe();
    return true;
}

// Completions.

// Of a send that completed as it was copied.
void Model::on_late_failure(Process& process, const rdm::Completion& completion,
                            const rdm::Failure& failure) {
    const auto fits = [&](const Record& record) {
        return record.owner == &process && (record.flags & FI_INJECT_COMPLETE) &&
               record.outcome == Outcome::succeeded && record.tag == completion.entry.tag &&
               record.size == completion.entry.len && record.peer->address.same_endpoint(failure.peer);
    };
    const auto send = std::find_if(records_.rbegin(), records_.rend(), fits);
    if (send == records_.rend())
        throw Objection(concat("process ", process.number, " has error ", failure.error, " of no operation"));
    send->outcome = Outcome::abandoned;
    on_failure(*send, failure.status);
}

void Model::on_completion(Process& process, const rdm::Completion& completion, const rdm::Failure& failure) {
    if (completion.entry.flags & FI_REMOTE_WRITE) return on_written(process, completion);
    if (!completion.entry.op_context) return on_late_failure(process, completion, failure);
    Record& record = *static_cast<Record*>(completion.entry.op_context);
    if (verbose_)
        note(concat(record.describe(), " ends: error ", failure.error, ", status ", int(failure.status)));
    record.require(record.owner == &process, "completed at another endpoint");
    record.require(record.outcome != Outcome::refused, "completed although it was refused");
    record.require(record.outcome == Outcome::pending, "completed twice");
    record.outcome = failure.error == FI_ECANCELED  ? Outcome::cancelled
                     : failure.status == Status::ok ? Outcome::succeeded
                                                    : Outcome::failed;
    record.place_in_queue = ++completions_;
    record.ended_after = process.host->unread_since();
    record.ended_by = simulation_.now();
    if (record.outcome == Outcome::cancelled)
        record.require(record.cancelling || lost_memory(record), "was cancelled unasked");
    else if (record.kind == Kind::receive)
        on_received(record, completion, failure);
    else if (failure.error != 0)
        on_failure(record, failure.status);
    else
        on_success(record);
    record.local.wipe();
    if (record.renewed && record.outcome != Outcome::cancelled) {
        post(record);
        records_.back().renewed = true;
    }
}

void Model::on_received(Record& receive, const rdm::Completion& completion, const rdm::Failure& failure) {
    const fi_cq_tagged_entry& entry = completion.entry;
    if (receive.peer && receive.outcome == Outcome::failed && !(entry.flags & FI_REMOTE_CQ_DATA))
        return on_failure(receive, failure.status);  // every message has data, so it met none
    receive.require(entry.data < records_.size() && receive.accepts(records_[entry.data]),
                    "took a message that was not for it");
    Record& send = records_[entry.data];
    send.require(!send.match, "arrived twice");
    send.match = &receive;
    receive.match = &send;
    if (receive.outcome == Outcome::failed) return;  // only if its send does, as the history will show

    const std::size_t length = std::min(send.size, receive.size);
    receive.require(entry.len == length && failure.overflow == send.size - length &&
                        failure.error == (length < send.size ? FI_ETRUNC : 0),
                    "reported a wrong length");
    receive.require(entry.tag == send.tag && completion.source == index_of(send.owner, *receive.owner),
                    "reported a wrong tag or source");
    const Bytes buffer = receive.local.bytes;
    receive.require(same(buffer.first(length), payload(send.id, length)) && blank(buffer.subspan(length)),
                    "has wrong bytes");
}

void Model::on_written(Process& target, const rdm::Completion& completion) {
    const std::uint64_t id = completion.entry.data;
    if (id >= records_.size() || records_[id].kind != Kind::write || records_[id].peer != &target)
        throw Objection(concat("process ", target.number, " was told of a write that nobody made"));
    Record& write = records_[id];
    write.require(!std::exchange(write.noticed, true), "arrived twice");
    write.require(same(write.remote.bytes, payload(id, write.size)), "left wrong bytes");
    write.remote.wipe();
}

void Model::on_success(Record& record) {
    record.require(record.flags & FI_COMPLETION, "made a completion that was not asked for");
    Process& peer = *record.peer;
    const bool awaited_peer = record.kind == Kind::write || (record.flags & FI_MATCH_COMPLETE);
    if (awaited_peer && peer.open()) {
        if (!record.noticed && !record.match) peer.host->report_completions();  // it may be busy
        record.require(record.noticed || record.match, "completed before it had landed");
    }
    if (record.kind == Kind::read)
        record.require(same(record.local.bytes, payload(record.id, record.size)), "has wrong bytes");
    if (record.is_access() && peer.host && peer.host->settings.strict_ah)
        record.require(peer.knows(*record.owner) || peer.absence_of(*record.owner).first > record.id,
                       "was served without an address vector entry");
    if (record.flags & FI_FENCE) check_fence(record);
}

void Model::check_fence(const Record& record) const {
    for (const Record& earlier : records_) {
        if (&earlier == &record) break;
        const bool awaited = earlier.kind != Kind::receive && earlier.owner == record.owner &&
                             earlier.peer == record.peer && (earlier.flags & FI_COMPLETION);
        record.require(!awaited || earlier.outcome != Outcome::pending,
                       "is out of order: it passed its fence");
    }
}

void Model::on_failure(Record& record, Status status) {
    const Time now = simulation_.now();
    ++tally_.failures;
    if (status == Status::unknown_peer)
        return record.require(came_from_stranger(record), "was refused although its target knew it");
    if (status == Status::local_access || status == Status::remote_access) {
        if (record.peer->open()) record.peer->host->report_completions();
        return record.require(lost_memory(record) || !record.peer->open(),
                              "failed although no fault excuses it");
    }
    record.require(status == Status::remote_abort || status == Status::no_destination ||
                       status == Status::unresponsive || status == Status::unreachable,
                   "failed with a status that no fault explains");
    if (record.peer->host)
        return record.require(excuses_.use_for(record, now) || record.peer->closing,
                              "failed although no fault excuses it");
    const SimulatedHost& host = *record.owner->host;
    Time since = std::max({record.posted_at, record.peer->died_at, record.owner->hindered_until});
    // A receive may need a link of its own, which is tried once in each tick until there is memory for it.
    if (record.kind == Kind::receive)
        since +=
            static_cast<int>(host.memory.failures() - record.earlier_wants) * host.endpoint.tick_interval();
    record.require(now <= since + host.settings.timeout + grace, "waited too long for a dead peer");
}

// The end.

Model::Tally Model::conclude() {
    cancel_receives([](const Record& receive) { return !receive.peer; });
    for (Record& record : records_) {
        if ((record.flags & FI_INJECT_COMPLETE) && record.outcome == Outcome::succeeded &&
            (record.owner->killed || excuses_.cover(record)))
            record.outcome = Outcome::abandoned;
        if (!record.owner->host || record.outcome != Outcome::pending) continue;
        if (!(record.flags & FI_COMPLETION)) record.outcome = Outcome::succeeded;
        record.require(record.outcome != Outcome::pending, "never completed");
    }
    check_history(records_, processes_, excuses_);
    for (Process& process : processes_) {
        if (!process.host) continue;
        check_idle(process);
        kill(process);
    }
    tally_.operations = records_.size();
    return tally_;
}

// All has been received, and the living know each other.
void Model::check_idle(Process& process) const {
    const auto require = [&](bool condition, const char* otherwise) {
        if (!condition) throw Objection(concat("process ", process.number, otherwise));
    };
    require(!process.closing, " never finished closing");
    rdm::Endpoint& endpoint = process.host->endpoint;
    const rdm::Snapshot kept = endpoint.snapshot(0);
    require(kept.pending.total == 0 && kept.unexpected.total == 0 && endpoint.stats().unexpected_bytes == 0,
            " still keeps an operation or a message");
    require(std::ranges::none_of(kept.peers,
                                 [](const fi_srd_peer& peer) { return peer.addr == FI_ADDR_NOTAVAIL; }),
            " still keeps a dead stranger");
    require(process.host->memory.bytes() <= idle_bytes, " has not given its memory back");
}

void Model::note(const std::string& event) const {
    if (verbose_) std::cout << (simulation_.now() - began_) / 1us << " us: " << event << '\n';
}

}  // namespace srd::test
