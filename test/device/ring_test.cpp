#include "device/ring.hpp"

#include <deque>
#include <random>

#include "base/descriptor.hpp"
#include "support/catch.hpp"

namespace srd {
namespace {

using Found = RingReader::Found;

struct Ring {
    bool write(std::size_t size, int fill, std::size_t skew = 0) {
        const MutableBytes known = skew == 0 ? writer.reserve_known(size) : MutableBytes();
        const MutableBytes room = known.empty() ? writer.reserve(size, size, skew) : known;
        if (room.empty()) return false;
        std::memset(room.data(), fill, size);
        known.empty() ? writer.commit(size) : writer.commit_known(size);
        return true;
    }
    Found read() {
        Found found = reader.next(packet);
        if (found == Found::skip) found = reader.next(packet);
        reader.release();
        return found;
    }
    bool packet_is(std::size_t size, int fill) const {
        const std::string expected(size, static_cast<char>(fill));
        return packet.size() == size && std::memcmp(packet.data(), expected.data(), size) == 0;
    }
    static record::Word word(std::uint64_t position, std::uint32_t size) {
        return record::Word{record::stamp(position)} << 32 | size;
    }

    RingControl control{};
    Mapping memory{ring_capacity};
    std::byte* bytes = memory.as<std::byte>();
    RingWriter writer{bytes, control};
    RingReader reader{bytes, control};
    Bytes packet;
};

TEST_CASE_METHOD(Ring, "a ring keeps records whole and in order over many laps", "[shm]") {
    const std::size_t capacity = GENERATE(+narrow_ring_capacity, +wide_ring_capacity, +ring_capacity);
    writer.widen(capacity);
    const std::size_t largest =
        writer.wide() ? RingWriter::largest_packet : RingWriter::largest_narrow_packet;
    std::mt19937 random(1);
    std::deque<std::pair<std::size_t, int>> unread;
    const auto check_oldest = [&] {
        REQUIRE_FALSE(unread.empty());
        REQUIRE(packet_is(unread.front().first, unread.front().second));
        unread.pop_front();
    };
    for (int step = 0; step < 12000; ++step) {
        const std::size_t size = 1 + random() % (step % 2 ? largest : 100);
        if (random() % 4 != 0 && write(size, step, step % 3 ? 0 : random() % cache_line)) {
            unread.emplace_back(size, step);
        } else if (unread.empty()) {
            REQUIRE(read() == Found::nothing);
            REQUIRE(writer.reserve(largest, largest).size() == largest);
        } else if (step % 5 == 0) {
            reader.take_plain(random() % (8 * KiB), [&](Bytes plain) {
                if (random() % 8 == 0) return false;
                packet = plain;
                check_oldest();
                return true;
            });
        } else {
            REQUIRE(read() == Found::packet);
            check_oldest();
        }
    }
    CHECK(writer.position() > 10 * ring_capacity);
    const auto untouched = [](std::byte byte) { return byte == std::byte{0}; };
    CHECK_FALSE(std::all_of(bytes + capacity / 2, bytes + capacity, untouched));
    CHECK(std::all_of(bytes + capacity, bytes + ring_capacity, untouched));
}

TEST_CASE_METHOD(Ring, "a skew starts a packet at any place in a cache line", "[shm]") {
    for (std::uintptr_t place = 0; place < cache_line; ++place) {
        REQUIRE(write(100, 1, RingWriter::skew_to_match(place)));
        REQUIRE(read() == Found::packet);
        CHECK(reinterpret_cast<std::uintptr_t>(packet.data()) % cache_line == place);
        CHECK(packet_is(100, 1));
    }
}

TEST_CASE_METHOD(Ring, "an old payload that imitates a record is not taken for one", "[shm]") {
    constexpr std::size_t size = 4000;
    REQUIRE(write(size, 0));
    for (std::size_t offset = cache_line; offset < size; offset += cache_line)
        record::word_at(bytes, offset).store(word(ring_capacity + offset, 8));
    REQUIRE(read() == Found::packet);
    while (writer.position() < ring_capacity + size) {
        REQUIRE(write(8, 1));
        REQUIRE(read() == Found::packet);
        REQUIRE(read() == Found::nothing);
    }
}

TEST_CASE_METHOD(Ring, "a size that leaves the ring is corruption", "[shm]") {
    REQUIRE(write(8, 1));
    REQUIRE(read() == Found::packet);
    const auto size = GENERATE(as<std::uint32_t>{}, ring_capacity - cache_line - 7,
                               1 << record::skew_shift | (ring_capacity - cache_line - 8), UINT32_MAX - 1);
    record::word_at(bytes, cache_line).store(word(cache_line, size));
    reader.take_plain(ring_capacity, [](Bytes) {
        FAIL("it was taken");
        return false;
    });
    CHECK(read() == Found::corruption);
}

TEST_CASE_METHOD(Ring, "a writer that stops mid-record has published nothing", "[shm]") {
    REQUIRE(write(100, 1));
    const MutableBytes room = writer.reserve(1000, 1000);
    std::memset(room.data(), 0xff, room.size());
    REQUIRE(read() == Found::packet);
    CHECK(packet_is(100, 1));
    CHECK_FALSE(reader.ready());
    CHECK(read() == Found::nothing);
}

TEST_CASE_METHOD(Ring, "a reader cannot claim to have consumed what was never written", "[shm]") {
    REQUIRE(write(8, 1));
    control.consumed = UINT64_MAX;
    CHECK(writer.consumed(writer.position()));
    CHECK_FALSE(writer.consumed(writer.position() + 1));
}

}  // namespace
}  // namespace srd
