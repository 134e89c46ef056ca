#include "rdm/unexpected_messages.hpp"

#include <algorithm>

namespace srd::rdm {

void UnexpectedMessages::for_each_view(auto visit) {
    if (first_) visit(*first_);
    if (second_) visit(*second_);
    if (third_) visit(*third_);
}

void UnexpectedMessages::remove(Unexpected& message) {
    for_each_view([&]<int number>(View<number>& view) {
        if (view.last == &message) view.last = arrivals_.before(message);
        List<Unexpected, InView<number>>::remove(message);
    });
    arrivals_.remove(message);
}

template <int number>
Unexpected* UnexpectedMessages::search(std::optional<View<number>>& slot, const Pattern& pattern,
                                       Senders senders) {
    if (!slot || slot->shape != pattern.shape()) {
        // Its buckets go, so its messages must not stay linked to each other.
        for (Unexpected* message = slot ? slot->last : nullptr; message; message = arrivals_.before(*message))
            List<Unexpected, InView<number>>::remove(*message);
        slot.emplace(pattern.shape());
    }
    View<number>& view = *slot;
    view.used_at = ++searches_;
    const auto taken = [&](const Unexpected& message) {
        return pattern.takes(message.head.tag, message.peer);
    };
    for (const Peer* sender : senders) {
        if (Unexpected* found = view.index.find(view.shape.key(pattern.tag, as_key(sender)), taken))
            return found;
    }
    Unexpected* message = view.last ? arrivals_.after(*view.last) : arrivals_.front();
    for (; message && !taken(*message); message = arrivals_.after(*message))
        view.index.add(*(view.last = message));
    return message;
}

Unexpected* UnexpectedMessages::find(const Pattern& pattern, Senders senders) {
    Unexpected* message = arrivals_.front();
    for (int passed = 0; passed < short_search; ++passed, message = arrivals_.after(*message)) {
        if (!message || pattern.takes(message->head.tag, message->peer)) return message;
    }
    // The view of this shape, or else the one that has been idle for longest.
    const auto rank = [&](const auto& view) {
        return !view ? 1 : view->shape == pattern.shape() ? 0 : view->used_at + 1;
    };
    const std::uint64_t best = std::min({rank(first_), rank(second_), rank(third_)});
    return rank(first_) == best    ? search(first_, pattern, senders)
           : rank(second_) == best ? search(second_, pattern, senders)
                                   : search(third_, pattern, senders);
}

void UnexpectedMessages::trim() {
    for_each_view([](auto& view) { view.index.trim(); });
}

}  // namespace srd::rdm
