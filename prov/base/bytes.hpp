// Views of raw memory, and the only way that structures enter or leave a packet.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <type_traits>

#include "base/likelihood.hpp"

namespace srd {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;
inline constexpr std::size_t cache_line = 64;

static_assert(std::endian::native == std::endian::little, "wire formats are little-endian");

// Padding would carry stray memory to a peer.
template <class T>
concept WireFormat = std::has_unique_object_representations_v<T>;

template <WireFormat T>
Bytes bytes_of(const T& value) {
    return {reinterpret_cast<const std::byte*>(&value), sizeof value};
}

// Copies a T off the front of `input`, so that a peer cannot change it once it has been checked.
template <WireFormat T>
std::optional<T> take(Bytes& input) {
    if (input.size() < sizeof(T)) return std::nullopt;
    T value;
    std::memcpy(&value, input.data(), sizeof value);
    input = input.subspan(sizeof value);
    return value;
}

// Writes `value` at the front of `output`, which must have room, and moves past it.
template <WireFormat T>
[[gnu::always_inline]] inline void put(MutableBytes& output, const T& value) {
    std::memcpy(output.data(), &value, sizeof value);
    output = output.subspan(sizeof value);
}

// memcpy that accepts the null pointer of an empty buffer, and spares the smallest payloads a call.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t size) {
    if (rarely(size < 8 || size > 16)) {
        if (size != 0) std::memcpy(to, from, size);
        return;
    }
    std::memcpy(to, from, 8);
    std::memcpy(to + size - 8, from + size - 8, 8);
}

inline void put_bytes(MutableBytes& output, Bytes bytes) {
    copy_bytes(output.data(), bytes.data(), bytes.size());
    output = output.subspan(bytes.size());
}

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

// Whether [offset, offset + length) lies within `size` bytes, without overflowing.
constexpr bool fits_within(std::uint64_t offset, std::uint64_t length, std::uint64_t size) {
    return offset <= size && length <= size - offset;
}

}  // namespace srd
