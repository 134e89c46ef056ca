#include "base/job_key.hpp"

#include <sodium.h>

#include "base/random.hpp"

namespace srd {
namespace {

const unsigned char* data_of(Bytes bytes) { return reinterpret_cast<const unsigned char*>(bytes.data()); }

void start_library() {
    static const bool started = ::sodium_init() >= 0;
    if (!started) refuse(FI_EOTHER, "libsodium could not start");
}

}  // namespace

JobKey::JobKey(Bytes secret) {
    if (secret.size() > max_size) refuse(FI_EINVAL, "a job key has at most ", max_size, " bytes");
    if (secret.empty()) return;
    start_library();
    ::crypto_generichash(digest_.data(), digest_.size(), data_of(secret), secret.size(), nullptr, 0);
}

JobKey JobKey::random() {
    return JobKey(bytes_of(std::array{unguessable<std::uint64_t>(), unguessable<std::uint64_t>()}));
}

Proof JobKey::sign(std::initializer_list<Bytes> statement) const {
    start_library();
    Proof proof;
    crypto_generichash_state state;
    ::crypto_generichash_init(&state, digest_.data(), digest_.size(), proof.size());
    for (const Bytes part : statement) ::crypto_generichash_update(&state, data_of(part), part.size());
    ::crypto_generichash_final(&state, proof.data(), proof.size());
    return proof;
}

bool JobKey::verify(const Proof& proof, std::initializer_list<Bytes> statement) const {
    return ::crypto_verify_16(proof.data(), sign(statement).data()) == 0;
}

}  // namespace srd
