// Pairs messages with receives, each in its own order. Exact tags are hashed and wildcards kept apart, so a
// deep queue of other tags costs nothing.
#pragma once

#include <vector>

#include "memory/stash.hpp"
#include "rdm/peers.hpp"
#include "rdm/request.hpp"

namespace srd::rdm {

class Inbox;
struct ByTag;
struct ByArrival;
struct OfInbox;

// A receive that no message has matched, or a multi-receive buffer, which hands a slice to each.
struct Receive : Hook<ByTag> {
    enum class State : std::uint32_t { posted, full, cancelled };

    explicit Receive(const Request& from) : request(from.copy()) {}

    Request request;
    std::uint64_t order = 0;  // its place among those posted
    Time seen{};
    std::size_t used = 0;
    std::uint32_t slices = 0;  // that have not ended; the buffer is handed back only after them
    State state = State::posted;
};

// A message that no receive has matched.
struct Unexpected : Hook<ByTag>, Hook<ByArrival>, Hook<OfInbox> {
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

// Lists of elements by the hash of their tag. Each keeps the order in which its elements were added.
template <class T, class Tag, std::uint64_t (*tag_of)(const T&)>
class TagBuckets {
public:
    List<T, Tag>& bucket(std::uint64_t tag) { return buckets_[tag * 0x9e3779b97f4a7c15 >> shift_]; }
    std::span<List<T, Tag>> buckets() { return buckets_; }

    void add(T& element) {
        if (count_ >= buckets_.size()) [[unlikely]]
            grow();
        bucket(tag_of(element)).push_back(element);
        ++count_;
    }
    void remove(T& element) {
        List<T, Tag>::remove(element);
        --count_;
    }

private:
    [[gnu::noinline]] void grow() try {
        std::vector<List<T, Tag>> old =
            std::exchange(buckets_, std::vector<List<T, Tag>>(2 * buckets_.size()));
        --shift_;
        for (List<T, Tag>& list : old) {
            for (T& element : list) bucket(tag_of(element)).push_back(element);
        }
    } catch (const std::bad_alloc&) {
        return;  // longer lists are only slower
    }

    std::vector<List<T, Tag>> buckets_{16};
    unsigned shift_ = 60;
    std::size_t count_ = 0;
};

class Matcher {
public:
    void add(Receive& receive) {
        receive.order = ++posts_;
        if (receive.request.ignore == 0)
            exact_.add(receive);
        else
            wildcards_.push_back(receive);
    }
    void remove(Receive& receive) {
        if (receive.request.ignore == 0)
            exact_.remove(receive);
        else
            wildcards_.remove(receive);
    }

    // The earliest receive that takes the message.
    Receive* find_receive(std::uint64_t tag, const Peer& from) {
        const auto takes = [&](const Receive& receive) { return accepts(receive.request, tag, from); };
        Receive* const exact = exact_.bucket(tag).find(takes);
        if (wildcards_.empty()) return exact;
        for (Receive& wildcard : wildcards_) {
            if (exact && exact->order < wildcard.order) break;
            if (takes(wildcard)) return &wildcard;
        }
        return exact;
    }

    Receive* find_receive(const void* context) {
        const auto has_context = [&](const Receive& receive) { return receive.request.context == context; };
        for (auto& bucket : exact_.buckets()) {
            if (Receive* receive = bucket.find(has_context)) return receive;
        }
        return wildcards_.find(has_context);
    }

    void add(Unexpected& message) {
        by_tag_.add(message);
        by_arrival_.push_back(message);
    }
    void remove(Unexpected& message) {
        by_tag_.remove(message);
        by_arrival_.remove(message);
    }

    // The earliest message that the receive takes.
    Unexpected* find_message(const Request& receive) {
        if (by_arrival_.empty()) return nullptr;
        const auto taken = [&](const Unexpected& message) {
            return accepts(receive, message.head.tag, message.peer);
        };
        return receive.ignore == 0 ? by_tag_.bucket(receive.tag).find(taken) : by_arrival_.find(taken);
    }

    std::uint64_t posts() const { return posts_; }
    List<Unexpected, ByArrival>& arrivals() { return by_arrival_; }

private:
    static bool accepts(const Request& receive, std::uint64_t tag, const Peer& from) {
        return ((receive.tag ^ tag) & ~receive.ignore) == 0 &&
               (receive.peer == FI_ADDR_UNSPEC || receive.peer == from.index);
    }
    static std::uint64_t receive_tag(const Receive& receive) { return receive.request.tag; }
    static std::uint64_t message_tag(const Unexpected& message) { return message.head.tag; }

    TagBuckets<Receive, ByTag, receive_tag> exact_;
    List<Receive, ByTag> wildcards_;
    std::uint64_t posts_ = 0;
    TagBuckets<Unexpected, ByTag, message_tag> by_tag_;
    List<Unexpected, ByArrival> by_arrival_;
};

}  // namespace srd::rdm
