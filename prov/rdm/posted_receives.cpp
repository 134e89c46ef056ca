#include "rdm/posted_receives.hpp"

#include <algorithm>

namespace srd::rdm {

Receive* PostedReceives::find(std::uint64_t tag, const Peer& from) {
    if (Receive* filed = filed_.empty() ? nullptr : search_filed(tag, from)) return filed;
    int passed = 0;
    for (Receive& receive : recent_) {
        if (receive.takes(tag, from)) return &receive;
        if (++passed <= short_search) continue;
        while (!receive.filing) file(*recent_.front());
    }
    return nullptr;
}

Receive* PostedReceives::search_filed(std::uint64_t tag, const Peer& from) {
    const auto takes = [&](const Filing& filing) { return filing.receive.takes(tag, from); };
    const Filing* earliest = nullptr;
    for (const ShapeInUse& slot : shapes_) {
        if (slot.receives == 0) continue;
        // Only equal keys keep their order in a bucket.
        const Filing* found = by_pattern_.find(slot.shape.key(tag, from.index), [&](const Filing& filing) {
            return filing.of_its_shape == &slot.receives && takes(filing);
        });
        if (found && (!earliest || found->order < earliest->order)) earliest = found;
    }
    for (const Filing& other : of_other_shapes_) {
        if (earliest && earliest->order < other.order) break;
        if (takes(other)) return &other.receive;
    }
    return earliest ? &earliest->receive : nullptr;
}

void PostedReceives::file(Receive& receive) {
    filed_.push_back(receive);
    Filing& filing = receive.filing.emplace(receive, ++filings_);
    const Shape shape = Pattern::of(receive.request).shape();
    auto slot = std::ranges::find(shapes_, shape, &ShapeInUse::shape);
    if (slot == shapes_.end()) slot = std::ranges::find(shapes_, 0U, &ShapeInUse::receives);
    if (slot == shapes_.end()) {
        of_other_shapes_.push_back(filing);
    } else {
        slot->shape = shape;
        ++*(filing.of_its_shape = &slot->receives);
        by_pattern_.add(filing);
    }
    by_context_.add(filing);
    if (!shape.directed) return;
    by_peer_.add(filing);
    unwatched_.push_back(filing);
}

void PostedReceives::file_all() {
    while (Receive* receive = recent_.front()) file(*receive);
}

void PostedReceives::unfile(Receive& receive) {
    if (receive.filing && receive.filing->of_its_shape) --*receive.filing->of_its_shape;
    receive.filing.reset();
}

Receive* PostedReceives::find_with_context(const void* context) {
    file_all();
    const Filing* found = by_context_.find(
        as_key(context), [&](const Filing& filing) { return filing.receive.request.context == context; });
    return found ? &found->receive : nullptr;
}

Receive* PostedReceives::find_directed_at(fi_addr_t peer) {
    file_all();
    const Filing* found =
        by_peer_.find(peer, [&](const Filing& filing) { return filing.receive.request.peer == peer; });
    return found ? &found->receive : nullptr;
}

void PostedReceives::watch_again(fi_addr_t peer) {
    for (Filing& filing : by_peer_.candidates(peer)) {
        if (filing.receive.request.peer == peer) unwatched_.push_back(filing);
    }
}

void PostedReceives::trim() {
    by_pattern_.trim();
    by_context_.trim();
    by_peer_.trim();
    by_region_.trim();
}

}  // namespace srd::rdm
