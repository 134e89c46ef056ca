// What the fuzz targets share: the fuzzer's bytes as a series of choices, and ways to spoil a packet.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <initializer_list>
#include <string>
#include <vector>

#include "device/address.hpp"

namespace srd::fuzz {

// Each has an allocation of its own, so that AddressSanitizer guards both ends.
using Packet = std::vector<std::byte>;

inline void check(bool condition, const char* promise) {
    if (condition) return;
    std::fprintf(stderr, "broken promise: %s\n", promise);
    std::abort();
}

inline std::uint32_t input_number = 0;

// The names of shared memory's sockets hold the address, so this one keeps clear of every real endpoint,
// every other fuzzer and every earlier input. Closing a socket need not free its name at once: whoever reads
// /proc/PID/fd, as lsof does, holds each file for a moment.
inline Address private_address(std::uint16_t qpn) {
    Address address{.qpn = qpn, .qkey = 7, .gid = {0x20, 0x01, 0x0d, 0xb8}};
    const pid_t process = ::getpid();
    std::memcpy(&address.gid[8], &process, sizeof process);
    std::memcpy(&address.gid[12], &input_number, sizeof input_number);
    return address;
}

// Once the bytes run out, every choice is the first.
class Input {
public:
    explicit Input(Bytes bytes) : rest_(bytes) {}

    bool empty() const { return rest_.empty(); }

    Bytes bytes(std::size_t most) {
        const Bytes taken = rest_.first(std::min(most, rest_.size()));
        rest_ = rest_.subspan(taken.size());
        return taken;
    }
    Packet packet(std::size_t most) {
        const Bytes taken = bytes(most);
        return {taken.begin(), taken.end()};
    }
    std::string text(std::size_t most) {
        const Bytes taken = bytes(most);
        const std::string all(reinterpret_cast<const char*>(taken.data()), taken.size());
        return all.substr(0, all.find('\0'));
    }

    template <class T>
    T any() {
        T value{};
        const Bytes taken = bytes(sizeof value);
        std::copy(taken.begin(), taken.end(), reinterpret_cast<std::byte*>(&value));
        return value;
    }
    std::size_t below(std::size_t limit) {
        if (limit <= 1) return 0;
        return (limit <= 256 ? any<std::uint8_t>() : any<std::uint32_t>()) % limit;
    }
    bool flag() { return below(2) == 1; }
    template <class T>
    T one_of(std::initializer_list<T> choices) {
        return choices.begin()[below(choices.size())];
    }

private:
    Bytes rest_;
};

void run_input(const auto& target, Bytes bytes) {
    ++input_number;
    Input input(bytes);
    target(input);
}

// Spoils packets that real peers have made. So they pass the checks of ids, keys and cookies, except where
// the fuzzer chooses, and no target needs to know a wire format.
class Meddler {
public:
    explicit Meddler(Input& input) : input_(input) {}

    void overhear(Bytes packet) {
        if (heard_.size() == 64) heard_.pop_front();
        heard_.emplace_back(packet.begin(), packet.end());
    }
    Packet replay() {
        return heard_.empty() ? Packet() : heard_[heard_.size() - 1 - input_.below(heard_.size())];
    }

    void spoil(Packet& packet, std::size_t at_least = 0) {
        for (std::size_t times = at_least + input_.below(3); times > 0; --times) spoil_once(packet);
        packet.shrink_to_fit();
    }

private:
    void spoil_once(Packet& packet) {
        const MutableBytes field = field_of(packet);
        switch (input_.below(7)) {
        case 0: return overwrite(field, input_.bytes(field.size()));
        case 1: return add(field, input_.any<std::int8_t>());
        case 2: return overwrite(field, bytes_of(edge_value(field.size())));
        case 3: {
            Packet other = replay();
            return overwrite(field, field_of(other));
        }
        case 4:
            packet.resize(input_.flag() ? input_.below(256)
                                        : packet.size() - input_.below(packet.size() + 1));
            break;
        case 5: packet.resize(packet.size() + input_.one_of<std::size_t>({1, 8, 24, 512, 9000})); break;
        default: packet = input_.packet(input_.below(256));
        }
    }

    // Headers come first, so that is where most fields are.
    MutableBytes field_of(MutableBytes packet) {
        const auto width = input_.one_of<std::size_t>({1, 2, 4, 8});
        if (packet.size() < width) return {};
        return packet.subspan(input_.below(std::min<std::size_t>(packet.size() / width, 256)) * width, width);
    }
    std::uint64_t edge_value(std::size_t width) {
        const std::uint64_t sign = std::uint64_t{1} << (8 * width - 1) % 64;
        return input_.one_of<std::uint64_t>({0, 1, UINT64_MAX, UINT64_MAX - 7, sign, sign - 1});
    }
    static void overwrite(MutableBytes field, Bytes value) {
        std::copy_n(value.begin(), std::min(field.size(), value.size()), field.begin());
    }
    static void add(MutableBytes field, std::int64_t step) {
        overwrite(field, bytes_of(Input(field).any<std::uint64_t>() + step));
    }

    Input& input_;
    std::deque<Packet> heard_;
};

void datagrams(Input& input);
void efa_packets(Input& input);
void protocol(Input& input);
void rings(Input& input);
void greetings(Input& input);
void addresses(Input& input);
void settings(Input& input);

}  // namespace srd::fuzz
