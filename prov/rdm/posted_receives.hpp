// The receives of one kind, tagged or not, that no message has matched.
//
// A receive starts in a plain queue, which is all that most ever need. It is filed in the indices once a
// search has passed it over, or something asks for receives by context or peer. So nothing walks over
// them all.
#pragma once

#include <array>
#include <optional>

#include "memory/region_users.hpp"
#include "rdm/pattern.hpp"

namespace srd::rdm {

struct Receive;
struct ByPattern;
struct ByContext;
struct ByPeer;
struct ToWatch;

struct Filing : Hook<ByPattern>, Hook<ByContext>, Hook<ByPeer>, Hook<ToWatch> {
    Filing(Receive& receive, std::uint64_t order) : receive(receive), order(order) {}

    Receive& receive;
    std::uint64_t order;
    std::size_t* of_its_shape = nullptr;
};

// A receive that no message has matched, or a multi-receive buffer, which hands a slice to each.
struct Receive : Hook<>, Hook<ByRegion> {
    enum class State : std::uint16_t { posted, full, withdrawn };

    explicit Receive(const Request& from)
        : request(from.copy()), simple_below(is_simple(from) ? from.buffers.size() + 1 : 0) {}
    // A message needs only to be copied, and to make an entry.
    static bool is_simple(const Request& request) {
        return request.buffers.is_plain() &&
               (request.flags & (FI_MULTI_RECV | FI_COMPLETION)) == FI_COMPLETION && !request.counter;
    }
    bool takes(std::uint64_t tag, const Peer& from) const { return Pattern::of(request).takes(tag, from); }
    std::uint64_t region_key() const { return request.buffers.region_key(); }

    Request request;
    std::size_t simple_below;  // the length of a message
    Time seen{};
    std::size_t used = 0;
    std::uint32_t slices = 0;  // that have not ended; the buffer is handed back only after them
    State state = State::posted;
    Status peer_ended = Status::ok;  // if that, and not the program, has withdrawn it
    std::optional<Filing> filing;
};

class PostedReceives {
public:
    void add(Receive& receive) {
        recent_.push_back(receive);
        by_region_.add(receive);
    }
    static void remove(Receive& receive) {
        receive.Hook<>::unlink();
        if (rarely(receive.filing.has_value())) unfile(receive);
    }

    // The earliest that takes the message.
    Receive* find(std::uint64_t tag, const Peer& from);
    // Null too where that would need a search. It gives one that is not filed.
    [[gnu::always_inline]] Receive* find_at_front(std::uint64_t tag, const Peer& from) {
        if (!filed_.empty() || recent_.empty()) [[unlikely]]
            return nullptr;
        Receive* const first = recent_.front();
        assume(first);
        return first->takes(tag, from) ? first : nullptr;
    }
    Receive* oldest_unfiled() { return recent_.front(); }
    Receive* find_with_context(const void* context);
    Receive* find_directed_at(fi_addr_t peer);
    // `visit` may remove the one that it is given.
    void for_users_of(const MemoryOwner& region, auto visit) {
        by_region_.for_candidates(region, [&](Receive& receive) {
            if (receive.Hook<>::linked() && receive.request.buffers.belongs_to(region)) visit(receive);
        });
    }
    // In the order of posting.
    void for_each(auto visit) {
        for (List<Receive>* list : {&filed_, &recent_}) {
            for (Receive& receive : *list) visit(receive);
        }
    }

    // For each tick. `watch` is given the peer of each directed receive once, when that has waited a whole
    // tick. It may remove receives, or give false to be asked again next time.
    void tick(auto watch) {
        List<Filing, ToWatch> due;
        due.append(waited_);
        file_all();
        waited_.append(unwatched_);
        while (Filing* filing = due.pop_front()) {
            if (!watch(filing->receive.request.peer)) waited_.push_back(*filing);
        }
    }
    bool wants_tick() const { return !recent_.empty() || !unwatched_.empty() || !waited_.empty(); }
    // Has tick() name the peer again.
    void watch_again(fi_addr_t peer);

    void trim();

private:
    struct ShapeInUse {
        Shape shape;
        std::size_t receives = 0;
    };
    struct PatternKey {
        std::uint64_t operator()(const Filing& filing) const {
            const Pattern pattern = Pattern::of(filing.receive.request);
            return pattern.shape().key(pattern.tag, pattern.peer);
        }
    };
    struct ContextKey {
        std::uint64_t operator()(const Filing& filing) const {
            return as_key(filing.receive.request.context);
        }
    };
    struct PeerKey {
        std::uint64_t operator()(const Filing& filing) const { return filing.receive.request.peer; }
    };

    Receive* search_filed(std::uint64_t tag, const Peer& from);
    void file(Receive& receive);
    void file_all();
    [[gnu::noinline]] static void unfile(Receive& receive);

    List<Receive> recent_;
    List<Receive> filed_;  // all older than those
    std::uint64_t filings_ = 0;
    std::array<ShapeInUse, 8> shapes_;
    Index<Filing, ByPattern, PatternKey> by_pattern_;
    List<Filing, ByPattern> of_other_shapes_;
    Index<Filing, ByContext, ContextKey> by_context_;
    Index<Filing, ByPeer, PeerKey> by_peer_;
    RegionUsers<Receive> by_region_;
    List<Filing, ToWatch> unwatched_;
    List<Filing, ToWatch> waited_;
};

// Those of an endpoint, or of a shared receive context.
struct ReceiveQueues {
    PostedReceives& of(bool tagged) { return by_kind[tagged]; }
    Receive& add(const Request& request) {
        Receive& receive = pool.create(request);
        of(request.kind & FI_TAGGED).add(receive);
        return receive;
    }
    void discard(Receive& receive) {
        PostedReceives::remove(receive);
        pool.destroy(receive);
    }
    Receive* find_with_context(const void* context) {
        Receive* const tagged = of(true).find_with_context(context);
        return tagged ? tagged : of(false).find_with_context(context);
    }
    void for_users_of(const MemoryOwner& region, auto visit) {
        for (PostedReceives& receives : by_kind) receives.for_users_of(region, visit);
    }
    // Gives the bytes that it freed.
    std::size_t trim() {
        for (PostedReceives& receives : by_kind) receives.trim();
        return pool.trim();
    }

    std::array<PostedReceives, 2> by_kind;
    Pool<Receive> pool;
    std::size_t min_multi_receive = 64;
};

}  // namespace srd::rdm
