// What the handshakes of all devices share: the greeting, its proof of the job key, who may connect, and what
// becomes of a peer's earlier incarnation. Any change here needs a new version of each device's format.
#pragma once

#include "device/queue_pair.hpp"

namespace srd {

enum class GreetingKind : std::uint8_t { hello, welcome };

// Every version starts with the sender, so that a peer of another version can be answered.
struct Greeting {
    Address sender;
    std::uint32_t recipient_qkey = Address::any_qkey;
    std::uint32_t protocol_version = 0;
};
static_assert(sizeof(Greeting) == 40 && WireFormat<Greeting>);

// The body of a hello or a welcome. The parameters are the device's own.
template <WireFormat Parameters>
struct SignedGreeting : Greeting {
    Parameters parameters;
    Proof proof{};

    // Nothing unless `body` is exactly one, from an address that can be a peer's on this transport.
    static std::optional<SignedGreeting> parse(Bytes body, Transport transport) {
        const auto parsed = take<SignedGreeting>(body);
        const bool sound =
            parsed && body.empty() && parsed->sender.complete() && parsed->sender.transport == transport;
        return sound ? parsed : std::nullopt;
    }

    Bytes signed_bytes() const { return bytes_of(*this).first(sizeof *this - sizeof proof); }
};

// Writes one queue pair's greetings, and judges those of its peers.
//
// A proof also covers a `binding`: what the handshake knows at both ends, and that makes the proof useless
// for another link.
class Greeter {
public:
    // `device` and `format_version` describe our packets to the user.
    Greeter(const QueuePairContext& context, const Address& own, const char* device, unsigned format_version)
        : context_(context), own_(own), device_(device), format_version_(format_version) {}

    Greeting greeting_for(const Address& peer) const { return {own_, peer.qkey, context_.protocol_version}; }

    template <class Parameters>
    SignedGreeting<Parameters> sign(GreetingKind kind, const Address& peer, const Parameters& parameters,
                                    Bytes binding) const {
        SignedGreeting<Parameters> greeting{greeting_for(peer), parameters};
        greeting.proof = context_.job_key.sign({bytes_of(kind), binding, greeting.signed_bytes()});
        return greeting;
    }

    // Whether the sender knows our qkey, or need not. If not, its status is no_destination.
    bool may_connect(const Greeting& hello) const {
        return hello.recipient_qkey == own_.qkey ||
               (hello.recipient_qkey == Address::any_qkey && context_.open_to_strangers);
    }

    // Gives ok, wrong_job_key, or feature_mismatch for another version of the protocol.
    template <class Parameters>
    Status verify(GreetingKind kind, const SignedGreeting<Parameters>& greeting, Bytes binding) const {
        if (!context_.job_key.verify(greeting.proof, {bytes_of(kind), binding, greeting.signed_bytes()}))
            return Status::wrong_job_key;
        return greeting.protocol_version == context_.protocol_version ? Status::ok : Status::feature_mismatch;
    }

    // Counts and tells why verify() refused a hello.
    void report_refusal(const Greeting& hello, Status status);
    // Tells the user, the first time, of a peer's version and ours. The protocol's matters only if the
    // formats agree. So a refusal for feature_mismatch must carry the refuser's versions.
    void report_versions(const Place& peer, unsigned format_version, std::uint32_t protocol_version = 0);

private:
    QueuePairContext context_;
    Address own_;
    const char* device_;
    unsigned format_version_;
    bool reported_versions_ = false;
};

// The rule for incarnations. A peer that has proved that it is at a place, as connector or as acceptor, ends
// the established links to its predecessors there, with this status. A claim alone ends nothing.
inline constexpr Status predecessor_status = Status::remote_abort;

inline bool is_predecessor(const Address& earlier, const Address& proved) {
    return earlier.place() == proved.place() && !earlier.same_endpoint(proved);
}

}  // namespace srd
