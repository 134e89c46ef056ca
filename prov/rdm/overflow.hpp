// What a channel holds only while its link is full or out of order, since an idle peer may cost 1 KiB in all.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/bytes.hpp"

namespace srd::rdm {

// Short packets in one block, for which room can be made beforehand.
class PacketQueue {
public:
    bool empty() const { return count_ == 0; }
    std::size_t size() const { return count_; }
    std::size_t capacity() const { return bytes_.capacity(); }

    // What can be pushed without an allocation.
    std::size_t room() const { return bytes_.capacity() - (bytes_.size() - start_); }

    void reserve(std::size_t bytes) {
        if (bytes_.capacity() - bytes_.size() >= bytes) return;
        bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<std::ptrdiff_t>(std::exchange(start_, 0)));
        if (room() < bytes) bytes_.reserve(2 * bytes_.size() + bytes);
    }
    void push(Bytes head, Bytes tail) {
        const auto length = static_cast<Length>(head.size() + tail.size());
        reserve(sizeof length + length);
        for (const Bytes part : {bytes_of(length), head, tail})
            bytes_.insert(bytes_.end(), part.begin(), part.end());
        ++count_;
    }
    Bytes front() const {
        Bytes rest = Bytes(bytes_).subspan(start_);
        const Length length = take<Length>(rest).value_or(0);
        return rest.first(length);
    }
    void pop() {
        start_ += sizeof(Length) + front().size();
        --count_;
    }

private:
    using Length = std::uint16_t;

    std::vector<std::byte> bytes_;
    std::size_t start_ = 0;
    std::size_t count_ = 0;
};

struct Overflow {
    // With room for the replies that one packet causes, and those that transfers add before the next comes.
    static void prepare(std::unique_ptr<Overflow>& overflow) {
        if (overflow) return overflow->replies.reserve(2 * KiB);
        auto fresh = std::make_unique<Overflow>();
        fresh->replies.reserve(2 * KiB);
        overflow = std::move(fresh);
    }
    // For those of one step of a transfer.
    bool has_room() const { return replies.room() >= 256; }

    PacketQueue replies;
    std::unordered_map<std::uint32_t, std::vector<std::byte>> early;
    std::optional<std::uint32_t> to_be_repeated;  // the number of a packet that has been handled
};

}  // namespace srd::rdm
