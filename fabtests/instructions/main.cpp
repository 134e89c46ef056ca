// Passes 8-byte tagged messages, writes and fetch-adds between two endpoints in one thread, for `count` to
// watch under callgrind. Prints a line for each round: its case and its number of messages.
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

constexpr size_t max_window = 16;
// Enough for a round to go round the ring more than once.
constexpr size_t messages_per_round = 1024;
constexpr int rounds = 40;
constexpr uint64_t key = 1;

enum class Operation { message, write, fetch_add };

void require(bool condition, const char* what) {
    if (condition) return;
    std::fprintf(stderr, "srd-instructions: %s failed\n", what);
    std::exit(1);
}

struct Side {
    explicit Side(fi_threading threading) {
        fi_info* hints = fi_allocinfo();
        hints->fabric_attr->prov_name = strdup("srd");
        hints->caps = FI_TAGGED | FI_RMA | FI_ATOMIC;
        hints->ep_attr->type = FI_EP_RDM;
        hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
        hints->domain_attr->threading = threading;
        fi_av_attr av_attr{.type = FI_AV_TABLE};
        fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_TAGGED};
        require(!fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, &info), "fi_getinfo");
        fi_freeinfo(hints);
        require(
            !fi_fabric(info->fabric_attr, &fabric, nullptr) && !fi_domain(fabric, info, &domain, nullptr) &&
                !fi_av_open(domain, &av_attr, &av, nullptr) && !fi_cq_open(domain, &cq_attr, &cq, nullptr) &&
                !fi_endpoint(domain, info, &ep, nullptr) && !fi_ep_bind(ep, &av->fid, 0) &&
                !fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(ep),
            "opening an endpoint");
        require(!fi_mr_reg(domain, &target, sizeof target, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, key, 0, &mr,
                           nullptr),
                "fi_mr_reg");
    }
    Side(const Side&) = delete;
    ~Side() {
        for (fid* object : {&mr->fid, &ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid})
            fi_close(object);
        fi_freeinfo(info);
    }

    void learn(const Side& other) {
        char name[64];
        size_t size = sizeof name;
        require(!fi_getname(&other.ep->fid, name, &size) && fi_av_insert(av, name, 1, &peer, 0, nullptr) == 1,
                "inserting an address");
    }

    fi_info* info = nullptr;
    fid_fabric* fabric = nullptr;
    fid_domain* domain = nullptr;
    fid_av* av = nullptr;
    fid_cq* cq = nullptr;
    fid_ep* ep = nullptr;
    fid_mr* mr = nullptr;
    uint64_t target = 0;
    uint64_t fetched = 0;
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    std::array<fi_cq_tagged_entry, max_window> entries{};
};

}  // namespace

// Callgrind finds these by name, so they are called through pointers that the compiler cannot see through.
extern "C" {
ssize_t counted_send(Side& side, Operation operation, uint64_t* word) {
    if (operation == Operation::write)
        return fi_write(side.ep, word, sizeof *word, nullptr, side.peer, 0, key, word);
    if (operation == Operation::fetch_add)
        return fi_fetch_atomic(side.ep, word, 1, nullptr, &side.fetched, nullptr, side.peer, 0, key,
                               FI_UINT64, FI_SUM, word);
    return fi_tsend(side.ep, word, sizeof *word, nullptr, side.peer, 1, word);
}
ssize_t counted_receive(Side& side, uint64_t* word) {
    return fi_trecv(side.ep, word, sizeof *word, nullptr, FI_ADDR_UNSPEC, 1, 0, word);
}
ssize_t counted_sender_read(Side& side) { return fi_cq_read(side.cq, side.entries.data(), max_window); }
ssize_t counted_receiver_read(Side& side) { return fi_cq_read(side.cq, side.entries.data(), max_window); }
void round_ends(const char* name, size_t window) {
    std::printf("%s/%zu %zu\n", name, window, messages_per_round);
}
}

namespace {

template <auto function>
auto call(auto&&... arguments) {
    const volatile auto opaque = function;
    return opaque(arguments...);
}

size_t completions(ssize_t result) {
    require(result >= 0 || result == -FI_EAGAIN, "fi_cq_read");
    return result < 0 ? 0 : result;
}

void pass(Side& sender, Side& receiver, Operation operation, size_t window) {
    static uint64_t value = 0;
    std::array<uint64_t, max_window> words{};
    ++value;
    const size_t receives = operation == Operation::message ? window : 0;
    const uint64_t expected =
        operation == Operation::write ? value : receiver.target + (window - receives) * value;
    for (size_t i = 0; i < receives; ++i) require(!call<counted_receive>(receiver, &words[i]), "fi_trecv");
    for (size_t i = 0; i < window; ++i) require(!call<counted_send>(sender, operation, &value), "posting");
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (size_t sent = 0, received = 0; sent < window || received < receives;) {
        received += completions(call<counted_receiver_read>(receiver));
        sent += completions(call<counted_sender_read>(sender));
        require(std::chrono::steady_clock::now() < deadline, "waiting for completions");
    }
    for (size_t i = 0; i < receives; ++i) require(words[i] == value, "comparing the data");
    require(receiver.target == expected, "comparing the region");
}

void run(const char* name, fi_threading threading, Operation operation) {
    Side sender(threading), receiver(threading);
    sender.learn(receiver);
    receiver.learn(sender);
    for (const size_t window : {max_window, size_t{1}}) {
        for (int round = 0; round < rounds; ++round) {
            for (size_t done = 0; done < messages_per_round; done += window)
                pass(sender, receiver, operation, window);
            call<round_ends>(name, window);
        }
    }
}

}  // namespace

int main() {
    run("domain", FI_THREAD_DOMAIN, Operation::message);
    run("safe", FI_THREAD_SAFE, Operation::message);
    run("write", FI_THREAD_DOMAIN, Operation::write);
    run("fetch-add", FI_THREAD_DOMAIN, Operation::fetch_add);
}
