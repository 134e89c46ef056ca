#include "simulation/history.hpp"

namespace srd::test {
namespace {

using Records = std::deque<Record>;

bool succeeded(const Record& record) { return record.outcome == Record::Outcome::succeeded; }

void check_memory(const Record& record) {
    if (record.outcome != Record::Outcome::pending || record.local.state == Memory::State::closed)
        record.require(blank(record.local.bytes), "had its buffer written after it was handed back");
    if (record.noticed) record.require(blank(record.remote.bytes), "was written again after it had landed");
    if (record.remote.state == Memory::State::closed)
        record.require(blank(record.remote.bytes), "wrote to a region that was closed");
}

// For a send or a write.
void check_arrival(const Record& record) {
    const bool arrived = record.match || record.noticed;
    if (record.outcome == Record::Outcome::cancelled || record.outcome == Record::Outcome::refused)
        record.require(!arrived && blank(record.remote.bytes),
                       "arrived although it was cancelled or refused");
    if (!succeeded(record)) return;
    if (record.match && !record.match->local.revoked())
        record.require(succeeded(*record.match), "succeeded, but its receive failed");
    if (record.peer->open()) record.require(arrived, "succeeded, but never arrived");
}

// Messages of one sender meet receives in the order in which both were posted. Nothing is promised of a send
// that did not succeed, and a dead process may have had matches that it never reported.
void check_matching(const Records& records, const Record& receive) {
    const Record& send = *receive.match;
    for (const Record& other : records) {
        if (other.id < send.id && other.owner == send.owner && succeeded(other) && other.match &&
            receive.accepts(other))
            send.require(other.match->id < receive.id, "is out of order: it overtook an earlier message");
        if (other.id < receive.id && other.accepts(send) && !other.match)
            receive.require(other.place_in_queue < receive.place_in_queue,
                            "is out of order: it overtook an earlier receive");
    }
}

// A directed receive gives up on its peer only once all that the peer sent has been matched.
void check_giving_up(const Records& records, const Record& receive, const Excuses& excuses) {
    for (const Record& send : records) {
        if (!receive.accepts(send) || !succeeded(send) || !send.match) continue;
        if (excuses.cover(receive) && send.ended_by >= receive.ended_after) continue;
        receive.require(send.match->id < receive.id, "failed although a message for it had been sent");
    }
}

// Each fetch-add that succeeded took effect once, in its process's order. Any other did so at most once.
void check_counter(const Records& records, const Process& target) {
    std::set<std::uint64_t> seen;
    std::map<const Process*, std::uint64_t> latest;
    std::uint64_t posted = 0;
    for (const Record& record : records) {
        if (record.kind != Operation::Kind::fetch_add || record.peer != &target) continue;
        posted += record.outcome != Record::Outcome::cancelled && record.outcome != Record::Outcome::refused;
        if (!succeeded(record)) continue;
        record.require(record.fetched < target.counter && seen.insert(record.fetched).second,
                       "fetched a wrong value");
        record.require(std::exchange(latest[record.owner], record.fetched) <= record.fetched,
                       "is out of order: it overtook an earlier atomic");
    }
    if (target.counter > posted)
        throw Objection(concat("a fetch-add at process ", target.number, " took effect twice"));
}

}  // namespace

void check_history(const Records& records, const std::deque<Process>& processes, const Excuses& excuses) {
    for (const Record& record : records) {
        check_memory(record);
        if (record.is_source()) check_arrival(record);
        if (record.kind != Operation::Kind::receive) continue;
        if (record.match)
            check_matching(records, record);
        else if (record.outcome == Record::Outcome::failed)
            check_giving_up(records, record, excuses);
    }
    for (const Process& process : processes) check_counter(records, process);
}

}  // namespace srd::test
