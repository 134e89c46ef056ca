// Random calls on three endpoints, valid and not, while allocations fail. Nothing may crash or leak, and each
// operation that is accepted must complete exactly once.
// Usage: srd-random-calls [COUNT [FIRST_SEED]]     A seed replays the calls, though not the threads' timing.
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>
#include <thread>

#include "party.hpp"

namespace random_calls {
namespace {

using namespace std::chrono_literals;
using State = Operation::State;

constexpr int steps_per_seed = 300;
uint64_t current_seed = 0;

class Run {
public:
    explicit Run(uint64_t seed) : random_(seed) {
        fail_allocations(seed, one_of<unsigned>({0, 12, 30, 100}), one_of<unsigned>({1, 1, 8}));
        for (std::optional<Party>& party : parties_) party.emplace();
        for (std::optional<Party>& party : parties_)
            for (std::optional<Party>& other : parties_) insert(*party, *other);
    }

    // Gives the number of operations that were accepted.
    long run() {
        for (int step = 0; step < steps_per_seed; ++step) take_step(parties_[below(parties_.size())]);
        fail_allocations(0, 0, 1);
        finish();
        fail_allocations(random_(), one_of<unsigned>({0, 1, 4}), 1);  // for closing
        return accepted_;
    }

private:
    size_t below(size_t limit) { return random_() % limit; }
    bool rarely() { return below(24) == 0; }
    template <class T>
    T one_of(std::initializer_list<T> choices) {
        return choices.begin()[below(choices.size())];
    }

    size_t any_size() { return one_of<size_t>({0, 8, 8, 64, 100, 1500, 20'000, 70'000, 300'000}); }
    fi_addr_t any_peer() { return rarely() ? one_of<fi_addr_t>({3, 4, 1000, FI_ADDR_UNSPEC}) : below(3); }
    uint64_t any_flags(std::initializer_list<uint64_t> usual) {
        return one_of(usual) | (below(12) == 0 ? FI_TRIGGER : 0) | (rarely() ? uint64_t{1} << below(64) : 0);
    }
    uint64_t transmit_flags() {
        return any_flags({0, 0, FI_INJECT, FI_MORE, FI_FENCE, FI_REMOTE_CQ_DATA, FI_INJECT_COMPLETE,
                          FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE});
    }

    // Usually one piece; at times too many, or a null one.
    std::vector<iovec> split(std::vector<char>& buffer) {
        std::vector<iovec> pieces(below(4) == 0 ? below(6) : 1);
        size_t offset = 0;
        for (iovec& piece : pieces) {
            const size_t rest = buffer.size() - offset;
            piece = {buffer.data() + offset, &piece == &pieces.back() ? rest : below(rest + 1)};
            offset += piece.iov_len;
        }
        if (!pieces.empty() && rarely()) pieces[0].iov_base = nullptr;
        return pieces;
    }

    void note_result(Operation& operation, ssize_t result) {
        Party::note_result(operation, result);
        accepted_ += result == 0;
    }

    void take_step(std::optional<Party>& slot) {
        Party& party = *slot;
        switch (below(16)) {
        case 0:
        case 1:
        case 2: return post_message(party, false, below(2) == 0, transmit_flags(), any_peer());
        case 3: return post_message(party, true, false, any_flags({0, 0, FI_MULTI_RECV}), any_source());
        case 4:
            return post_message(party, true, true,
                                any_flags({0, 0, 0, FI_PEEK, FI_PEEK | FI_CLAIM, FI_PEEK | FI_DISCARD}),
                                any_source());
        case 5:
        case 6: return post_rma(party);
        case 7: return post_atomic(party);
        case 8: return inject(party);
        case 9: return take_back(party);
        case 10: return below(2) == 0 ? change_addresses(party) : open_something(party);
        case 11: return rarely() ? replace(slot) : below(4) == 0 ? party.toggle_region() : void();
        default: return party.poll();
        }
    }

    fi_addr_t any_source() { return below(3) == 0 ? any_peer() : FI_ADDR_UNSPEC; }

    void post_message(Party& party, bool receives, bool tagged, uint64_t flags, fi_addr_t peer) {
        Operation& operation = party.prepare(receives ? "a receive" : "a send", flags, receives, any_size());
        const std::vector<iovec> pieces = split(operation.buffer);
        const fi_msg plain{pieces.data(), nullptr, pieces.size(), peer, &operation, 1};
        const fi_msg_tagged with_tag{pieces.data(), nullptr,  pieces.size(), peer,
                                     below(3),      below(4), &operation,    1};
        note_result(operation, tagged
                                   ? TRY((receives ? fi_trecvmsg : fi_tsendmsg)(party.ep, &with_tag, flags))
                                   : TRY((receives ? fi_recvmsg : fi_sendmsg)(party.ep, &plain, flags)));
    }

    uint64_t any_key() { return rarely() ? random_() : Party::region_key; }
    uint64_t any_offset() {
        return rarely() ? one_of<uint64_t>({1, Party::region_size - 4, UINT64_MAX}) : 64 * below(8);
    }

    void post_rma(Party& party) {
        const bool reads = below(2) == 0;
        const uint64_t flags = reads ? any_flags({0, FI_FENCE}) : transmit_flags();
        Operation& operation = party.prepare(reads ? "a read" : "a write", flags, false, any_size());
        const std::vector<iovec> pieces = split(operation.buffer);
        std::vector<fi_rma_iov> ranges;
        for (const iovec& piece : split(operation.buffer))
            ranges.push_back({any_offset(), piece.iov_len, any_key()});
        const fi_msg_rma message{pieces.data(), nullptr,       pieces.size(), any_peer(),
                                 ranges.data(), ranges.size(), &operation,    1};
        note_result(operation, TRY((reads ? fi_readmsg : fi_writemsg)(party.ep, &message, flags)));
    }

    void post_atomic(Party& party) {
        constexpr size_t widest = 32;
        const size_t count = one_of<size_t>({1, 1, 4, 16, 0, 1000});
        const uint64_t flags = transmit_flags();
        Operation& operation = party.prepare("an atomic", flags, false, 2 * count * widest);
        const fi_ioc operands{operation.buffer.data(), count};
        fi_ioc results{operation.buffer.data() + count * widest, rarely() ? count / 2 : count};
        const fi_rma_ioc range{any_offset(), count, any_key()};
        const fi_msg_atomic message{&operands,
                                    nullptr,
                                    1,
                                    any_peer(),
                                    &range,
                                    1,
                                    static_cast<fi_datatype>(below(16)),
                                    static_cast<fi_op>(below(20)),
                                    &operation,
                                    1};
        note_result(operation,
                    message.op >= FI_CSWAP ? TRY(fi_compare_atomicmsg(party.ep, &message, &operands, nullptr,
                                                                      1, &results, nullptr, 1, flags))
                    : below(2) == 0 ? TRY(fi_fetch_atomicmsg(party.ep, &message, &results, nullptr, 1, flags))
                                    : TRY(fi_atomicmsg(party.ep, &message, flags)));
    }

    void inject(Party& party) {
        const std::vector<char> buffer(any_size());
        const fi_addr_t peer = any_peer();
        if (below(2) == 0)
            TRY(fi_tinject(party.ep, buffer.data(), buffer.size(), peer, below(3)));
        else
            TRY(fi_inject_write(party.ep, buffer.data(), buffer.size(), peer, any_offset(), any_key()));
    }

    void take_back(Party& party) {
        if (party.operations.empty()) return;
        Operation& operation = party.operations[below(party.operations.size())];
        if (operation.state == State::claimed) return claim(party, operation);
        TRY(fi_cancel(&party.ep->fid, &operation));
    }

    void claim(Party& party, Operation& operation) {
        operation.flags = one_of<uint64_t>({FI_CLAIM, FI_CLAIM | FI_DISCARD});
        operation.buffer.resize(any_size());
        const iovec piece{operation.buffer.data(), operation.buffer.size()};
        const fi_msg_tagged message{.msg_iov = &piece, .iov_count = 1, .context = &operation};
        note_result(operation, TRY(fi_trecvmsg(party.ep, &message, operation.flags)));
    }

    static void insert(Party& party, const Party& peer) {
        fi_addr_t index = FI_ADDR_NOTAVAIL;
        const int result = TRY(fi_av_insert(party.av, peer.name.data(), 1, &index, 0, nullptr));
        if ((result == 1) != (index != FI_ADDR_NOTAVAIL))
            fail("fi_av_insert's result and its index disagree");
    }

    void change_addresses(Party& party) {
        fi_addr_t index = any_peer();
        std::array<char, 64> buffer{};
        size_t size = below(buffer.size());
        TRY(fi_av_lookup(party.av, index, buffer.data(), &size));
        size = below(buffer.size());
        TRY(fi_av_straddr(party.av, party.name.data(), buffer.data(), &size));
        TRY(fi_av_remove(party.av, &index, 1, rarely() ? random_() : 0));
        insert(party, *parties_[index % parties_.size()]);
    }

    template <class Object>
    static void close_if_open(int result, Object* const& object) {
        if (result == 0) close_object(&object->fid);
    }

    void open_something(Party& party) {
        const uint64_t flags = rarely() ? uint64_t{1} << below(64) : 0;
        const auto wait = static_cast<fi_wait_obj>(below(7));
        fi_cq_attr cq_attributes{below(100), flags, static_cast<fi_cq_format>(below(6)), wait};
        fi_cntr_attr counter_attributes{.wait_obj = wait, .flags = flags};
        fi_eq_attr eq_attributes{below(100), flags, wait};
        fid_cq* cq = nullptr;
        fid_cntr* counter = nullptr;
        fid_eq* eq = nullptr;
        fid_ep* ep = nullptr;
        switch (below(6)) {
        case 0: return close_if_open(TRY(fi_cq_open(party.domain, &cq_attributes, &cq, nullptr)), cq);
        case 1:
            return close_if_open(TRY(fi_cntr_open(party.domain, &counter_attributes, &counter, nullptr)),
                                 counter);
        case 2: return close_if_open(TRY(fi_eq_open(party.fabric, &eq_attributes, &eq, nullptr)), eq);
        case 3: return close_if_open(TRY(fi_ep_alias(party.ep, &ep, FI_TRANSMIT | flags)), ep);
        case 4: return close_if_open(TRY(fi_endpoint(party.domain, party.info, &ep, nullptr)), ep);
        default:
            fid* const busy =
                one_of({&party.cq->fid, &party.av->fid, &party.counter->fid, &party.domain->fid});
            if (TRY(fi_close(busy)) == 0) fail("an object closed while it was in use");
        }
    }

    // The others' operations on it must end.
    void replace(std::optional<Party>& slot) {
        slot.emplace();
        for (std::optional<Party>& other : parties_) {
            fi_addr_t index = &slot - parties_.data();
            TRY(fi_av_remove(other->av, &index, 1, 0));
            insert(*slot, *other);
            insert(*other, *slot);
        }
    }

    const Operation* find_pending(bool receives) {
        for (const std::optional<Party>& party : parties_)
            for (const Operation& operation : party->operations)
                if (operation.state == State::pending && operation.receives == receives) return &operation;
        return nullptr;
    }

    // Fires every trigger and takes every message, so that all sends can end; then cancels the receives.
    void finish() {
        for (std::optional<Party>& party : parties_) fi_cntr_add(party->counter, steps_per_seed);
        const auto deadline = std::chrono::steady_clock::now() + 60s;
        for (const bool receives : {false, true})
            while (const Operation* pending = find_pending(receives)) {
                if (std::chrono::steady_clock::now() > deadline)
                    fail(pending->call + (" with flags " + std::to_string(pending->flags)) +
                         " never completed");
                for (std::optional<Party>& party : parties_)
                    receives ? cancel_receives(*party) : take_messages(*party);
                std::this_thread::sleep_for(20us);
            }
    }

    void take_messages(Party& party) {
        for (Operation& operation : party.operations)
            if (operation.state == State::claimed) claim(party, operation);
        const bool waiting = !party.operations.empty() && party.operations.back().call == sweep &&
                             party.operations.back().state == State::pending;
        if (!waiting) {
            Operation& operation = party.prepare(sweep, 0, true, 0);
            note_result(operation, fi_recv(party.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, &operation));
        }
        const fi_msg_tagged any_tag{.addr = FI_ADDR_UNSPEC, .ignore = UINT64_MAX};
        fi_trecvmsg(party.ep, &any_tag, FI_PEEK | FI_DISCARD);
        party.poll();
    }

    static void cancel_receives(Party& party) {
        for (Operation& operation : party.operations)
            if (operation.state == State::pending) fi_cancel(&party.ep->fid, &operation);
        party.poll();
    }

    static constexpr const char* sweep = "a closing receive";
    std::mt19937_64 random_;
    std::array<std::optional<Party>, 3> parties_;
    long accepted_ = 0;
};

// With no memory at all, a queue still holds an entry for each operation that was accepted, far past its
// size.
void check_room_is_reserved() {
    const Party party;
    std::vector<char> contexts(3000);
    for (char& context : contexts) fi_recv(party.ep, nullptr, 0, nullptr, FI_ADDR_UNSPEC, &context);
    fail_allocations(0, 1, 1);
    for (char& context : contexts) TRY(fi_cancel(&party.ep->fid, &context));
    for (char& context : contexts) {
        fi_cq_err_entry entry{};
        const bool read = TRY(fi_cq_read(party.cq, &entry, 1)) == -FI_EAVAIL &&
                          TRY(fi_cq_readerr(party.cq, &entry, 0)) == 1;
        if (!read || entry.op_context != &context) fail("a queue lost an entry");
    }
    fail_allocations(0, 0, 1);
}

long open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

}  // namespace

void fail(const std::string& what) {
    std::fprintf(stderr, "seed %lu: %s\n", current_seed, what.c_str());
    _exit(1);
}

}  // namespace random_calls

int main(int argc, char** argv) {
    using namespace random_calls;
    const uint64_t count = argc > 1 ? std::strtoull(argv[1], nullptr, 10) : 30;
    const uint64_t first = argc > 2 ? std::strtoull(argv[2], nullptr, 10) : 1;
    spare_this_thread();
    check_room_is_reserved();
    Run(0).run();  // has the provider make what it keeps for good
    fail_allocations(0, 0, 1);
    const long failed_before = failed_allocations();

    long accepted = 0;
    for (current_seed = first; current_seed < first + count; ++current_seed) {
        std::fprintf(stderr, "%lu ", current_seed);  // for whoever reads of a crash
        const long allocations = live_allocations(), descriptors = open_descriptors();
        accepted += Run(current_seed).run();
        fail_allocations(0, 0, 1);
        if (const long leaked = live_allocations() - allocations)
            fail(std::to_string(leaked) + " allocations leaked");
        if (open_descriptors() != descriptors) fail("a descriptor leaked");
    }
    const long failed = failed_allocations() - failed_before;
    std::fprintf(stderr, "\n%ld operations were accepted, and %ld allocations failed\n", accepted, failed);
    if (count >= 10 && (accepted == 0 || failed == 0)) fail("nothing was put to the test");
}
