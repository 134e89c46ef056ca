// The secret that the processes of a job share, and the keyed hashes by which they prove it.
#pragma once

#include <array>
#include <initializer_list>

#include "base/bytes.hpp"

namespace srd {

using Proof = std::array<std::uint8_t, 16>;

// Having no key is a key like any other, so a peer that lacks ours is refused like one with a wrong key.
class JobKey {
public:
    static constexpr std::size_t max_size = 1024;

    JobKey() = default;
    // No bytes give no key. Throws if there are too many.
    explicit JobKey(Bytes secret);
    // One that nobody else has.
    static JobKey random();

    explicit operator bool() const { return digest_ != Digest{}; }
    bool operator==(const JobKey&) const = default;

    Proof sign(std::initializer_list<Bytes> statement) const;
    bool verify(const Proof& proof, std::initializer_list<Bytes> statement) const;

private:
    using Digest = std::array<unsigned char, 32>;

    Digest digest_{};
};

}  // namespace srd
