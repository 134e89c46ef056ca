// One endpoint with all that it is bound to, and the record of what it was asked to do.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_trigger.h>

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "allocations.hpp"

// A call into the provider, during which allocations may fail.
#define TRY(call) (random_calls::InProvider(), (call))

namespace random_calls {

[[noreturn]] void fail(const std::string& what);

struct Operation {
    enum class State { refused, pending, claimed, ended };

    fi_triggered_context context;  // first, so that the operation's address is its context
    const char* call;
    uint64_t flags;
    bool receives;
    State state = State::refused;
    // Freed when the operation ends, so that AddressSanitizer sees any later use.
    std::vector<char> buffer;
};

class Party {
public:
    static constexpr uint64_t region_key = 1;
    static constexpr size_t region_size = 400'000;
    static constexpr size_t queue_size = 512;

    // Repeats each step for as long as it runs out of memory.
    Party();
    Party(const Party&) = delete;
    ~Party();

    Operation& prepare(const char* call, uint64_t flags, bool receives, size_t size);
    static void note_result(Operation& operation, ssize_t result);
    // Reads the queue, and fails if an entry is for no pending operation.
    void poll();
    void toggle_region();

    fi_info* info = nullptr;
    fid_fabric* fabric = nullptr;
    fid_domain* domain = nullptr;
    fid_av* av = nullptr;
    fid_cq* cq = nullptr;
    fid_cntr* counter = nullptr;
    fid_ep* ep = nullptr;
    std::array<char, 64> name{};
    std::deque<Operation> operations;

private:
    void complete(void* context, uint64_t flags, bool succeeded);

    fid_mr* region_ = nullptr;
    std::vector<char> memory_;
};

// Fails unless it closes, however short memory is.
void close_object(fid* object);

}  // namespace random_calls
