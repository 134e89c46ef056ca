#include "simulation/model.hpp"

#include <rdma/fi_domain.h>

#include <iostream>

#include "base/text.hpp"

namespace srd::test {
namespace {

using Kind = Operation::Kind;

constexpr std::uint64_t counter_key = 1;
constexpr std::uint64_t first_key = 2;
constexpr std::uint64_t one = 1;
// Beyond the time-out, for an operation on a dead peer to end.
constexpr Duration grace = 2s;

// No two operations, and no two offsets, have the same bytes.
std::vector<std::byte> payload(std::size_t id, std::size_t size) {
    std::vector<std::byte> bytes(round_up(size, sizeof(std::uint64_t)));
    std::uint64_t word = scramble(id);
    for (MutableBytes rest = bytes; !rest.empty(); word += 0x0123456789abcdef) put(rest, word);
    bytes.resize(size);
    return bytes;
}

bool same(Bytes left, Bytes right) {
    return left.size() == right.size() &&
           (left.empty() || !std::memcmp(left.data(), right.data(), left.size()));
}

bool blank(Bytes bytes) {
    return bytes.empty() ||
           (bytes[0] == std::byte{0} && same(bytes.first(bytes.size() - 1), bytes.subspan(1)));
}

// A buffer that has been handed back is wiped, so that a late read gives wrong bytes and a late write shows.
void wipe(std::vector<std::byte>& bytes) { std::fill(bytes.begin(), bytes.end(), std::byte{0}); }

bool accepts(const Operation& receive, const Operation& send) {
    return receive.kind == Kind::receive && send.kind == Kind::send && send.peer == receive.owner &&
           (!receive.peer || receive.peer == send.owner) && receive.tagged == send.tagged &&
           ((receive.tag ^ send.tag) & ~receive.ignore) == 0;
}

fi_addr_t index_of(const Process* peer, const Process& at) {
    return peer ? at.host->addresses.index_of(peer->address) : FI_ADDR_UNSPEC;
}

}  // namespace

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
        if (other.host) other.host->addresses.insert(address);
    }
    return process;
}

void Model::kill(Process& process) {
    process.host->report_completions();
    note(concat("process ", process.number, " ends"));
    const Stats& stats = process.host->endpoint.stats();
    if (stats.protocol_violations > 0)
        throw Objection(concat("process ", process.number, " saw a peer break the protocol"));
    tally_.resends += stats.udp_resends;
    tally_.duplicates += stats.udp_duplicates;
    process.host.reset();
    process.died_at = simulation_.now();
}

void Model::excuse(const Place& one, const Place& other, Time until) {
    for (Excuse* excuse : {&excuses_[{one, other}], &excuses_[{other, one}]})
        *excuse = {std::max(excuse->until, until), true};
}

void Model::post(const Operation& operation) {
    Record& record = records_.emplace_back(Record{operation, records_.size(), simulation_.now()});
    if (verbose_) note(describe(record) + " is posted");
    const rdm::RemoteRequest request = request_for(record);
    rdm::Endpoint& endpoint = record.owner->host->endpoint;
    if (record.kind == Kind::receive)
        endpoint.receive(request);
    else
        require(record.kind == Kind::send ? endpoint.send(request) : endpoint.access(request), record,
                "was refused");
    if (record.flags & FI_INJECT) wipe(record.local);
    record.owner->host->wake();
}

void Model::receive_everything(Process& process, std::size_t size) {
    for (const bool tagged : {false, true}) {
        post({Kind::receive, &process, nullptr, size, FI_COMPLETION, tagged, 0, tagged ? UINT64_MAX : 0});
        records_.back().renewed = true;
    }
}

// Gives the record its memory.
rdm::RemoteRequest Model::request_for(Record& record) {
    const bool is_source = record.kind == Kind::send || record.kind == Kind::write;
    record.local = is_source ? payload(record.id, record.size) : std::vector<std::byte>(record.size);
    rdm::RemoteRequest request{{.flags = record.flags | (is_source ? FI_REMOTE_CQ_DATA : 0),
                                .peer = index_of(record.peer, *record.owner),
                                .context = &record,
                                .tag = record.tag,
                                .ignore = record.ignore,
                                .data = is_source ? record.id : 0,
                                .buffers = {record.local.data(), record.size}}};
    if (record.kind == Kind::send || record.kind == Kind::receive) {
        request.kind = (record.tagged ? FI_TAGGED : FI_MSG) | (is_source ? FI_SEND : FI_RECV);
    } else if (record.kind == Kind::fetch_add) {
        request.kind = FI_ATOMIC | FI_READ;
        request.atomic = {FI_UINT64, FI_SUM};
        request.buffers = {&one, sizeof one};
        request.results = {&record.fetched, sizeof record.fetched};
        request.ranges.push_back({0, sizeof one, counter_key});
    } else {
        request.kind = FI_RMA | (is_source ? FI_WRITE : FI_READ);
        record.remote = is_source ? std::vector<std::byte>(record.size) : payload(record.id, record.size);
        const std::uint64_t key = first_key + record.id;
        if (record.peer->host)
            record.peer->host->regions.add({record.remote, 0, is_source ? FI_REMOTE_WRITE : FI_REMOTE_READ},
                                           key);
        request.ranges.push_back({0, record.size, key});
    }
    return request;
}

void Model::on_completion(Process& process, const rdm::Completion& completion, const rdm::Failure& failure) {
    if (completion.entry.flags & FI_REMOTE_WRITE) return on_written(process, completion);
    Record& record = *static_cast<Record*>(completion.entry.op_context);
    if (verbose_)
        note(concat(describe(record), " ends: error ", failure.error, ", status ", int(failure.status)));
    require(record.owner == &process, record, "completed at another endpoint");
    require(record.outcome == Outcome::pending, record, "completed twice");
    record.outcome = failure.error == FI_ECANCELED  ? Outcome::cancelled
                     : failure.status == Status::ok ? Outcome::succeeded
                                                    : Outcome::failed;
    if (record.kind == Kind::receive) {
        if (record.outcome != Outcome::cancelled) on_received(record, completion, failure);
    } else if (completion.failed) {
        on_failure(record, failure.status);
    } else {
        on_success(record);
    }
    wipe(record.local);
    if (record.renewed && record.outcome != Outcome::cancelled) {
        post(record);
        records_.back().renewed = true;
    }
}

void Model::on_received(Record& receive, const rdm::Completion& completion, const rdm::Failure& failure) {
    const fi_cq_tagged_entry& entry = completion.entry;
    require(entry.data < records_.size() && accepts(receive, records_[entry.data]), receive,
            "took a message that was not for it");
    Record& send = records_[entry.data];
    require(!send.match, send, "arrived twice");
    send.match = &receive;
    receive.match = &send;
    if (receive.outcome == Outcome::failed) return;  // check_ending() looks for its excuse

    const std::size_t length = std::min(send.size, receive.size);
    require(entry.len == length && failure.overflow == send.size - length &&
                failure.error == (length < send.size ? FI_ETRUNC : 0),
            receive, "reported a wrong length");
    require(entry.tag == send.tag && completion.source == index_of(send.owner, *receive.owner), receive,
            "reported a wrong tag or source");
    const Bytes buffer = receive.local;
    require(same(buffer.first(length), payload(send.id, length)) && blank(buffer.subspan(length)), receive,
            "has wrong bytes");
}

void Model::on_written(Process& target, const rdm::Completion& completion) {
    const std::uint64_t id = completion.entry.data;
    if (id >= records_.size() || records_[id].kind != Kind::write || records_[id].peer != &target)
        throw Objection(concat("process ", target.number, " was told of a write that nobody made"));
    Record& write = records_[id];
    require(!std::exchange(write.noticed, true), write, "arrived twice");
    require(same(write.remote, payload(id, write.size)), write, "left wrong bytes");
    wipe(write.remote);
}

void Model::on_success(Record& record) {
    require(record.flags & FI_COMPLETION, record, "made a completion that was not asked for");
    if (record.kind == Kind::write) require(record.noticed, record, "completed before it had landed");
    if (record.kind == Kind::read)
        require(same(record.local, payload(record.id, record.size)), record, "has wrong bytes");
    if (record.flags & FI_MATCH_COMPLETE) require(record.match, record, "completed before it was received");
    if (!(record.flags & FI_FENCE)) return;
    for (const Record& earlier : records_) {
        if (&earlier == &record) break;
        const bool awaited = earlier.kind != Kind::receive && earlier.owner == record.owner &&
                             earlier.peer == record.peer && (earlier.flags & FI_COMPLETION);
        require(!awaited || earlier.outcome != Outcome::pending, record,
                "is out of order: it passed its fence");
    }
}

void Model::on_failure(Record& record, Status status) {
    const Time now = simulation_.now();
    ++tally_.failures;
    require(status == Status::remote_abort || status == Status::no_destination ||
                status == Status::unresponsive || status == Status::unreachable,
            record, "failed with a status that no fault explains");
    if (!record.peer->host) {
        const Time since = std::max(record.posted_at, record.peer->died_at);
        return require(now <= since + record.owner->host->settings.timeout + grace, record,
                       "waited too long for a dead peer");
    }
    // One side may have given up unheard. The other finds that out, once, when it next uses the link.
    Excuse& excuse = excuses_[{record.owner->address.place(), record.peer->address.place()}];
    if (excuse.link_may_be_stale && now > excuse.until) excuse = {now, false};
    require(record.posted_at <= excuse.until, record, "failed although no fault excuses it");
}

Model::Tally Model::conclude() {
    for (Record& record : records_) {
        if (!record.owner->host || record.outcome != Outcome::pending) continue;
        if (!(record.flags & FI_COMPLETION)) record.outcome = Outcome::succeeded;
        if (record.kind == Kind::receive && record.owner->host->endpoint.cancel(&record))
            record.owner->host->report_completions();
        require(record.outcome != Outcome::pending, record, "never completed");
    }
    for (Record& record : records_) check_ending(record);
    for (Process& process : processes_) {
        check_counter(process);
        if (process.host) kill(process);
    }
    tally_.operations = records_.size();
    return tally_;
}

void Model::check_ending(Record& record) {
    if (record.outcome == Outcome::pending) return;  // its process died
    require(blank(record.local), record, "had its buffer written after it completed");
    if (record.noticed) require(blank(record.remote), record, "was written again after it had landed");
    if (record.kind == Kind::receive && record.match) check_matching(record);
    if (record.outcome != Outcome::succeeded || record.kind == Kind::receive) return;
    if (record.match)
        require(record.match->outcome == Outcome::succeeded, record, "succeeded, but its receive failed");
    if (!record.peer->host) return;
    if (record.kind == Kind::send) require(record.match, record, "succeeded, but never arrived");
    if (record.kind == Kind::write) require(record.noticed, record, "succeeded, but never arrived");
}

// Messages of one sender meet receives in the order in which both were posted. Nothing is promised of a send
// that did not succeed, and a dead process may have had matches that it never reported.
void Model::check_matching(const Record& receive) const {
    const Record& send = *receive.match;
    for (const Record& other : records_) {
        if (other.id < send.id && other.owner == send.owner && other.outcome == Outcome::succeeded &&
            other.match && accepts(receive, other))
            require(other.match->id < receive.id, send, "is out of order: it overtook an earlier message");
        if (other.id < receive.id && accepts(other, send))
            require(other.outcome != Outcome::cancelled, receive,
                    "is out of order: it overtook an earlier receive");
    }
}

// Each fetch-add that succeeded took effect once, in its process's order. Any other did so at most once.
void Model::check_counter(const Process& target) const {
    std::set<std::uint64_t> seen;
    std::map<const Process*, std::uint64_t> latest;
    std::uint64_t posted = 0;
    for (const Record& record : records_) {
        if (record.kind != Kind::fetch_add || record.peer != &target) continue;
        ++posted;
        if (record.outcome != Outcome::succeeded) continue;
        require(record.fetched < target.counter && seen.insert(record.fetched).second, record,
                "fetched a wrong value");
        require(std::exchange(latest[record.owner], record.fetched) <= record.fetched, record,
                "is out of order: it overtook an earlier atomic");
    }
    if (target.counter > posted)
        throw Objection(concat("a fetch-add at process ", target.number, " took effect twice"));
}

std::string Model::describe(const Record& record) {
    constexpr std::array names{"send", "receive", "write", "read", "fetch-add"};
    return concat(names.at(static_cast<std::size_t>(record.kind)), ' ', record.id, " (", record.size,
                  " bytes, process ", record.owner->number, " with ",
                  record.peer ? std::to_string(record.peer->number) : "any", ')');
}

void Model::require(bool condition, const Record& record, const char* otherwise) const {
    if (!condition) throw Objection(concat(describe(record), ' ', otherwise));
}

void Model::note(const std::string& event) const {
    if (verbose_) std::cout << (simulation_.now() - began_) / 1us << " us: " << event << '\n';
}

}  // namespace srd::test
