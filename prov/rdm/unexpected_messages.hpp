// The messages of one kind, tagged or not, that no receive has matched.
//
// They lie in the order of arrival. Those that a search has passed over are also in a view, which hashes them
// for receives of one shape, so that the next such search begins where the last one ended.
#pragma once

#include <optional>

#include "base/index.hpp"
#include "memory/stash.hpp"
#include "rdm/pattern.hpp"

namespace srd::rdm {

class Inbox;
struct ByArrival;
struct OfInbox;
struct ById;
template <int number>
struct InView;

struct Unexpected : Hook<ByArrival>,
                    Hook<OfInbox>,
                    Hook<ById>,
                    Hook<InView<0>>,
                    Hook<InView<1>>,
                    Hook<InView<2>> {
    Unexpected(const wire::Message& head, Peer& peer) : head(head), peer(peer) {}

    wire::Message head;
    Peer& peer;
    Inbox* inbox = nullptr;      // set while more is to come or a reply is owed
    Status status = Status::ok;  // of the session, if that ended meanwhile
    std::uint32_t stored = 0;
    void* claimant = nullptr;
    Time seen{};
    Stash payload;
};

class UnexpectedMessages {
public:
    using Arrivals = List<Unexpected, ByArrival>;

    bool empty() const { return arrivals_.empty(); }
    Arrivals& arrivals() { return arrivals_; }

    void add(Unexpected& message) { arrivals_.push_back(message); }
    void remove(Unexpected& message);
    // The earliest that the pattern takes, of one sender's. `Senders` are the contexts of the peer that it
    // names, or else one that is null.
    using Senders = std::span<const Peer* const>;
    Unexpected* find(const Pattern& pattern, Senders senders);
    void trim();

private:
    // By its Peer, since a sender's index can change while its messages wait.
    struct KeyOf {
        Shape shape;
        std::uint64_t operator()(const Unexpected& message) const {
            return shape.key(message.head.tag, as_key(&message.peer));
        }
    };
    template <int number>
    struct View {
        explicit View(const Shape& shape) : shape(shape), index(KeyOf{shape}) {}

        Shape shape;
        Index<Unexpected, InView<number>, KeyOf> index;
        Unexpected* last = nullptr;  // it has all up to this one
        std::uint64_t used_at = 0;
    };

    void for_each_view(auto visit);
    template <int number>
    Unexpected* search(std::optional<View<number>>& view, const Pattern& pattern, Senders senders);

    Arrivals arrivals_;
    std::uint64_t searches_ = 0;
    // Enough for MPI's receives, whose source, tag or neither may be any.
    std::optional<View<0>> first_;
    std::optional<View<1>> second_;
    std::optional<View<2>> third_;
};

}  // namespace srd::rdm
