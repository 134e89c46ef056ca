// Just enough of a verbs program to drive the emulated device through the real libefa.
#pragma once

#include <infiniband/efadv.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/clock.hpp"
#include "base/descriptor.hpp"
#include "emulator/abi.hpp"
#include "emulator/memory.hpp"
#include "support/catch.hpp"

namespace efasim::test {

using namespace std::chrono_literals;

struct Release {
    void operator()(ibv_context* context) const { ibv_close_device(context); }
    void operator()(ibv_comp_channel* channel) const { ibv_destroy_comp_channel(channel); }
    void operator()(ibv_pd* domain) const { ibv_dealloc_pd(domain); }
    void operator()(ibv_mr* region) const { ibv_dereg_mr(region); }
    void operator()(ibv_ah* handle) const { ibv_destroy_ah(handle); }
    void operator()(ibv_cq_ex* queue) const { ibv_destroy_cq(ibv_cq_ex_to_cq(queue)); }
    void operator()(ibv_qp* queue_pair) const { ibv_destroy_qp(queue_pair); }
};
template <class Object>
using Handle = std::unique_ptr<Object, Release>;

inline constexpr unsigned all_access =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

struct Name {
    ibv_gid gid;
    std::uint32_t qpn;
    std::uint32_t qkey;
};

struct Outcome {
    std::uint64_t id;
    std::uint32_t status;
    std::uint32_t length;
    std::uint32_t source_qpn;
    std::uint32_t source_handle;
    std::optional<std::uint32_t> immediate;
    std::optional<ibv_gid> source_gid;
};

struct Setup {
    unsigned device = 0;
    bool datagram = false;
    std::uint8_t rnr_retry = 7;
    std::uint32_t depth = 64;
    unsigned access = all_access;
    std::size_t memory = 1 << 16;
};

// A context with a queue pair that is ready to send, and a region of bytes that are unlike any other's.
class Node {
public:
    explicit Node(const Setup& setup = {});

    Name name() const;
    ibv_sge buffer(std::size_t length, std::size_t offset = 0) const;
    // Each of these gives null, and leaves errno, if the device refuses.
    Handle<ibv_qp> make_qp() const;
    Handle<ibv_mr> make_region(std::span<std::byte> bytes, unsigned access) const;
    Handle<ibv_ah> make_handle(const ibv_gid& gid) const;
    int move_to(ibv_qp_state state, int mask = 0) const;

    // Makes `peer` the destination of what follows.
    void aim_at(const Name& peer);
    int receive(std::vector<ibv_sge> buffers, std::uint64_t id = 0) const;
    int send(std::vector<ibv_sge> buffers, std::uint64_t id = 0) const;
    int read(const ibv_sge& local, const ibv_sge& remote) const;
    // Posts a request, and edits it in the ring before the device sees it.
    void tamper(const std::function<int()>& post, const std::function<void(SendDescriptor&)>& edit);
    // libefa 44 has no call for it, so this is a send that has been tampered with.
    void write(const ibv_sge& local, const ibv_sge& remote, std::optional<std::uint32_t> immediate = {});
    std::atomic_ref<std::uint32_t> send_doorbell() const {
        return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(send_ring_ + MappedRing::doorbell_offset));
    }

    std::optional<Outcome> poll(srd::Duration patience) const;
    Outcome next() const;
    std::uint32_t status() const { return next().status; }
    bool quiet() const { return !poll(20ms); }

    Setup setup;
    std::vector<std::byte> memory;
    Handle<ibv_context> context;
    Handle<ibv_pd> domain;
    Handle<ibv_comp_channel> channel;
    Handle<ibv_cq_ex> cq;
    Handle<ibv_mr> region;
    Handle<ibv_qp> qp;
    Handle<ibv_ah> handle;
    Name destination{};

private:
    srd::Mapping file_;
    std::byte* send_ring_ = nullptr;  // its doorbell's page, then its entries
};

// Two nodes that aim at each other.
struct Pair {
    explicit Pair(const Setup& first = {}, const Setup& second = {}) : a(first), b(second) {
        a.aim_at(b.name());
        b.aim_at(a.name());
    }
    Node a, b;
};

// The errno of a call that has made nothing.
int refusal(const auto& object) { return object ? 0 : errno; }

// Of this process, by a name that efasim_count() knows.
std::uint64_t count_of(const char* name);

bool same(const ibv_sge& left, const ibv_sge& right);

}  // namespace efasim::test
