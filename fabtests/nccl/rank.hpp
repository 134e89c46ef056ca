// The libfabric objects of one rank, opened the way aws-ofi-nccl opens them.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <array>
#include <deque>
#include <thread>
#include <vector>

#include "buffer.hpp"

enum class Protocol { sendrecv, rdma };

using Name = std::array<char, 56>;

struct Endpoint {
    fid_ep* ep = nullptr;
    fid_av* av = nullptr;
    Name name{};

    fi_addr_t insert(const Name& peer) const;
};

struct Region {
    void* descriptor;
    std::uint64_t key;
    std::uint64_t address;  // of its first byte, as peers must give it
};

struct Operation {
    fi_context2 context{};
    bool done = false;
    fi_cq_tagged_entry entry{};
};

class Rank {
public:
    Rank(Protocol protocol, bool allow_shared_memory);
    Rank(const Rank&) = delete;
    Rank& operator=(const Rank&) = delete;
    ~Rank();

    // Each has its own address vector, and all share one completion queue.
    Endpoint open_endpoint(std::uint32_t traffic_class = FI_TC_UNSPEC);

    // Both last as long as the rank.
    const Buffer& allocate(Memory memory, std::size_t size) { return buffers_.emplace_back(memory, size); }
    Region enrol(const Buffer& buffer);

    void progress();

    template <class Condition>
    void until(Condition condition) {
        while (!condition()) {
            progress();
            std::this_thread::yield();
        }
    }

    // `call` takes the context, and is repeated while it asks for that.
    template <class Call>
    void post(Operation& operation, Call call) {
        ssize_t result = 0;
        until([&] { return (result = call(&operation)) != -FI_EAGAIN; });
        require_zero(result, "posting an operation");
    }

    fi_cq_tagged_entry wait(const Operation& operation) {
        until([&] { return operation.done; });
        return operation.entry;
    }

    template <class Call>
    fi_cq_tagged_entry complete(Call call) {
        Operation operation;
        post(operation, call);
        return wait(operation);
    }

    // The next completion of a peer's write with CQ data.
    fi_cq_tagged_entry next_arrival();

private:
    void set_options(fid_ep* ep) const;

    bool allow_shared_memory_;
    fi_info* info_;
    fid_fabric* fabric_ = nullptr;
    fid_domain* domain_ = nullptr;
    fid_cq* cq_ = nullptr;
    std::vector<fid*> opened_;
    std::deque<Buffer> buffers_;
    std::deque<fi_cq_tagged_entry> arrivals_;
    std::uint64_t next_key_ = 0;
};
