// The tests that run over libfabric.
#include "transfers.hpp"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <optional>

#include "fabric.hpp"

namespace bench {
namespace {

// A note is an empty message: a reply, a greeting or the end of a batch.
enum Tag : std::uint64_t { data_tag = 1, note_tag, first_other_tag };

// An endpoint and the one peer that it is talking to.
struct Flow {
    EndpointGroup& group;
    fid_ep* endpoint;
    fi_addr_t peer;

    void expect(std::span<std::byte> buffer, Tag tag) const {
        void* descriptor = buffer.empty() ? nullptr : group.descriptor();
        group.receive("fi_trecv", [&](void* context) {
            return fi_trecv(endpoint, buffer.data(), buffer.size(), descriptor, FI_ADDR_UNSPEC, tag, 0,
                            context);
        });
    }
    void inject(std::span<const std::byte> buffer, Tag tag) const {
        group.inject("fi_tinject",
                     [&] { return fi_tinject(endpoint, buffer.data(), buffer.size(), peer, tag); });
    }
    void send_note() const { inject({}, note_tag); }
    void await_note() const {
        expect({}, note_tag);
        group.finish_receives();
    }
};

class FabricWorkload : public Workload {
public:
    FabricWorkload(const std::string& provider, const Role& role)
        : Workload(role),
          domain_(provider, role.job),
          group_(domain_, role.heartbeat),
          flow_{group_, group_.open_endpoint(), FI_ADDR_NOTAVAIL},
          injects_(role.job.size <= std::min(inject_limit, domain_.info().tx_attr->inject_size)) {
        role.partner.send_bytes(address_of(flow_.endpoint));
        const std::string partner_address = role.partner.receive_bytes();
        flow_.peer = domain_.insert(partner_address);
        remote_ = role.partner.exchange(group_.expose(payload_.memory(), flow_.endpoint));

        if (role.job.idle_peers != 0) {
            if (role.leads()) greet_idle_peers();
            host_idle_peers(provider, partner_address);
            if (!role.leads()) greet_idle_peers();
        }
        group_.post_other_tags(flow_.endpoint, first_other_tag, role.job.posted_tags);
    }

    void progress() override { group_.poll(); }
    std::string provider() const override { return domain_.info().fabric_attr->prov_name; }

protected:
    void expect(std::uint64_t message) { flow_.expect(payload_.incoming(message), data_tag); }

    void send(std::uint64_t message) {
        const auto buffer = payload_.outgoing(message);
        if (injects_) return flow_.inject(buffer, data_tag);
        group_.transmit("fi_tsend", [&](void* context) {
            return fi_tsend(flow_.endpoint, buffer.data(), buffer.size(), group_.descriptor(), flow_.peer,
                            data_tag, context);
        });
    }

    FabricDomain domain_;
    EndpointGroup group_;
    Flow flow_;
    bool injects_;
    RemoteMemory remote_;

private:
    // An idle peer has had one exchange with the measured endpoint, which so holds real state for it.
    // Each side keeps the other's, in a domain that it never polls again.
    void host_idle_peers(const std::string& provider, const std::string& partner_address) {
        FabricDomain& domain = idle_domain_.emplace(provider, Job{.idle_peers = role_.job.idle_peers});
        EndpointGroup& group = idle_group_.emplace(domain, role_.heartbeat);
        const fi_addr_t partner = domain.insert(partner_address);
        for (std::uint32_t i = 0; i < role_.job.idle_peers; ++i) {
            const Flow idle{group, group.open_endpoint(), partner};
            role_.partner.send_bytes(address_of(idle.endpoint));
            idle.await_note();
            idle.send_note();
            poll_until_told(group);
            role_.partner.receive<Greeted>();
        }
    }

    void greet_idle_peers() {
        for (std::uint32_t i = 0; i < role_.job.idle_peers; ++i) {
            poll_until_told(group_);
            const Flow idle{group_, flow_.endpoint, domain_.insert(role_.partner.receive_bytes())};
            idle.send_note();
            idle.await_note();
            role_.partner.send(Greeted{});
        }
    }

    void poll_until_told(EndpointGroup& group) {
        while (!role_.partner.readable()) group.poll();
    }

    struct Greeted {};
    std::optional<FabricDomain> idle_domain_;
    std::optional<EndpointGroup> idle_group_;
};

// Each side posts its receive just after sending, while its own message is in flight.
class PingPong final : public FabricWorkload {
public:
    using FabricWorkload::FabricWorkload;

    void lead(std::uint64_t iterations, Laps& laps) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            send(i);
            expect(i);
            laps.mark();
            group_.finish_receives();
        }
        group_.finish_transmits();
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            expect(i);
            group_.finish_receives();
            send(i);
        }
        group_.finish_transmits();
    }
};

class Stream final : public FabricWorkload {
public:
    using FabricWorkload::FabricWorkload;

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            for (unsigned message = 0; message < window; ++message) send(i * window + message);
            flow_.await_note();
            group_.finish_transmits();
        }
    }

    // Receives are posted a window ahead, so that no message is unexpected and no reply waits for them.
    void follow(std::uint64_t iterations) override {
        expect_window(0);
        for (std::uint64_t i = 1; i <= iterations; ++i) {
            const bool more = i < iterations;
            if (more) expect_window(i);
            group_.finish_receives(more ? window : 0);
            flow_.send_note();
        }
    }

private:
    void expect_window(std::uint64_t iteration) {
        for (unsigned message = 0; message < window; ++message) expect(iteration * window + message);
    }
};

class Write final : public FabricWorkload {
public:
    using FabricWorkload::FabricWorkload;

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            for (unsigned message = 0; message < window; ++message) write(i * window + message);
            group_.finish_transmits();
            flow_.send_note();
            flow_.await_note();
        }
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            flow_.await_note();
            flow_.send_note();
        }
    }

private:
    void write(std::uint64_t message) {
        const auto buffer = payload_.outgoing(message);
        const std::uint64_t target = remote_.address + payload_.incoming_offset(message);
        if (injects_)
            return group_.inject("fi_inject_write", [&] {
                return fi_inject_write(flow_.endpoint, buffer.data(), buffer.size(), flow_.peer, target,
                                       remote_.key);
            });
        group_.transmit("fi_write", [&](void* context) {
            return fi_write(flow_.endpoint, buffer.data(), buffer.size(), group_.descriptor(), flow_.peer,
                            target, remote_.key, context);
        });
    }
};

// A read is its own reply, so the target only polls until the batch is over.
class Read final : public FabricWorkload {
public:
    using FabricWorkload::FabricWorkload;

    void lead(std::uint64_t iterations, Laps&) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            for (unsigned message = 0; message < window; ++message) read(i * window + message);
            group_.finish_transmits();
        }
        flow_.send_note();
    }

    void follow(std::uint64_t) override { flow_.await_note(); }

private:
    void read(std::uint64_t message) {
        const auto buffer = payload_.incoming(message);
        const std::uint64_t source = remote_.address + payload_.outgoing_offset(message);
        group_.transmit("fi_read", [&](void* context) {
            return fi_read(flow_.endpoint, buffer.data(), buffer.size(), group_.descriptor(), flow_.peer,
                           source, remote_.key, context);
        });
    }
};

// Each side has one word for the other to change: in its payload, or else in a mapped heap.
class OnOneWord : public FabricWorkload {
public:
    OnOneWord(const std::string& provider, const Role& role) : FabricWorkload(provider, role) {
        operand_ = 1;
        result_ = 0;
        target_ = {remote_.address + payload_.incoming_offset(0), remote_.key};
        if (!role.job.mapped_heap) return;
        void* base = nullptr;
        heap_ = domain_.open_mapped_heap(sizeof *word_, base);
        word_ = static_cast<std::uint64_t*>(base);
        target_ = role.partner.exchange(domain_.name_for_peers(*heap_, base));
    }

    void prepare(const Batch&) override {}

protected:
    std::uint64_t own_word() const { return std::atomic_ref(*word_).load(std::memory_order_acquire); }

    std::uint64_t& operand_ = *reinterpret_cast<std::uint64_t*>(payload_.outgoing(0).data());
    std::uint64_t& result_ = *reinterpret_cast<std::uint64_t*>(payload_.incoming(0).data());
    RemoteMemory target_;

private:
    std::uint64_t* word_ = &result_;
    Owned<fid_mr> heap_;
};

// Each side watches its word, and answers by writing the same count to the other's.
class WritePingPong final : public OnOneWord {
public:
    using OnOneWord::OnOneWord;

    void lead(std::uint64_t iterations, Laps& laps) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            write(++count_);
            laps.mark();
            await(count_);
        }
    }

    void follow(std::uint64_t iterations) override {
        for (std::uint64_t i = 0; i < iterations; ++i) {
            await(++count_);
            write(count_);
        }
    }

    bool arrived_intact() const override { return own_word() == count_; }

private:
    void write(std::uint64_t value) {
        group_.inject("fi_inject_write", [&] {
            return fi_inject_write(flow_.endpoint, &value, sizeof value, flow_.peer, target_.address,
                                   target_.key);
        });
    }

    // On a mapped heap only the first writes need their target's help, so there it polls as seldom as UCX's
    // test.
    void await(std::uint64_t value) {
        const unsigned looks_per_poll = role_.job.mapped_heap ? 1024 : 1;
        for (unsigned left = looks_per_poll; own_word() != value;) {
            if (--left > 0) continue;
            group_.poll();
            left = looks_per_poll;
        }
    }

    std::uint64_t count_ = 0;
};

// Counts up in the follower's word.
class FetchAdd final : public OnOneWord {
public:
    FetchAdd(const std::string& provider, const Role& role) : OnOneWord(provider, role) {
        std::size_t count = 0;
        if (fi_fetch_atomicvalid(flow_.endpoint, FI_UINT64, FI_SUM, &count) != 0)
            throw ExitError(Exit::unavailable, provider + " has no 64-bit fetch-add");
    }

    void lead(std::uint64_t iterations, Laps& laps) override {
        void* descriptor = group_.descriptor();
        for (std::uint64_t i = 0; i < iterations; ++i) {
            group_.transmit("fi_fetch_atomic", [&](void* context) {
                return fi_fetch_atomic(flow_.endpoint, &operand_, 1, descriptor, &result_, descriptor,
                                       flow_.peer, target_.address, target_.key, FI_UINT64, FI_SUM, context);
            });
            laps.mark();
            group_.finish_transmits();
            all_in_sequence_ &= result_ == additions_++;
        }
        flow_.send_note();
    }

    void follow(std::uint64_t iterations) override {
        flow_.await_note();
        additions_ += iterations;
    }

    bool arrived_intact() const override {
        return role_.leads() ? all_in_sequence_ : own_word() == additions_;
    }

private:
    std::uint64_t additions_ = 0;
    bool all_in_sequence_ = true;
};

}  // namespace

std::unique_ptr<Workload> make_transfer(const std::string& provider, const Role& role) {
    switch (role.job.test) {
    case Test::latency: return std::make_unique<PingPong>(provider, role);
    case Test::write: return std::make_unique<Write>(provider, role);
    case Test::read: return std::make_unique<Read>(provider, role);
    case Test::fetch_add: return std::make_unique<FetchAdd>(provider, role);
    case Test::write_latency: return std::make_unique<WritePingPong>(provider, role);
    default: return std::make_unique<Stream>(provider, role);
    }
}

}  // namespace bench
