// What a real kernel or device may do to a verbs command, and at an awkward moment.
#include <dlfcn.h>
#include <poll.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include <atomic>
#include <cstdarg>
#include <filesystem>
#include <future>
#include <span>

#include "launch.hpp"

namespace {

// For a scope, it stands in for one command in every thread. `run` has the device do it, and both give 0 or
// an errno. No such command may be under way when it ends.
class Interception {
public:
    using Body = std::function<int(const std::function<int()>& run, void* response)>;

    Interception(uint64_t command, Body body) : command_(command), body_(std::move(body)) { current = this; }
    Interception(const Interception&) = delete;
    ~Interception() { current = nullptr; }

    static int handle(const ib_uverbs_ioctl_hdr& request, const std::function<int()>& run) {
        const Interception* const active = current;
        if (!active || request.object_id != UVERBS_OBJECT_DEVICE ||
            request.method_id != UVERBS_METHOD_INVOKE_WRITE ||
            value_of(request, UVERBS_ATTR_WRITE_CMD) != active->command_)
            return run();
        return active->body_(run, reinterpret_cast<void*>(value_of(request, UVERBS_ATTR_CORE_OUT)));
    }

private:
    static uint64_t value_of(const ib_uverbs_ioctl_hdr& request, uint16_t name) {
        const auto* const first = reinterpret_cast<const ib_uverbs_attr*>(&request + 1);
        for (const ib_uverbs_attr& attribute : std::span(first, request.num_attrs)) {
            if (attribute.attr_id == name) return attribute.data;
        }
        return 0;
    }

    static inline std::atomic<const Interception*> current;
    uint64_t command_;
    Body body_;
};

size_t hung_up_descriptors() {
    size_t count = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
        pollfd state{std::stoi(entry.path().filename()), 0, 0};
        count += poll(&state, 1, 0) > 0 && (state.revents & (POLLHUP | POLLERR));
    }
    return count;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int ioctl(int file, unsigned long request, ...) noexcept {
    static const auto next = reinterpret_cast<decltype(&ioctl)>(dlsym(RTLD_NEXT, "ioctl"));
    va_list rest;
    va_start(rest, request);
    void* const argument = va_arg(rest, void*);
    va_end(rest);
    if (request != RDMA_VERBS_IOCTL) return next(file, request, argument);
    const int error = Interception::handle(*static_cast<const ib_uverbs_ioctl_hdr*>(argument),
                                           [&] { return next(file, request, argument) == 0 ? 0 : errno; });
    if (error != 0) errno = error;
    return error == 0 ? 0 : -1;
}

TEST_CASE("an endpoint works although it opened while another gave its queue-pair number back", "[kernel]") {
    if (!in_launch()) return;
    Node closing, opening;
    Handle<fid_ep> predecessor = closing.open_endpoint();
    std::future<Handle<fid_ep>> opened;
    {
        const Interception destruction(IB_USER_VERBS_CMD_DESTROY_QP, [&](const auto& run, void*) {
            const int error = run();
            opened = std::async(std::launch::async, [&] { return opening.open_endpoint(); });
            opened.wait_for(200ms);
            return error;
        });
        OK(predecessor.close());
    }
    const Handle<fid_ep> successor = opened.get();
    Buffer out = pattern(small), in(small);
    POST(fi_trecv(successor, in.data(), small, nullptr, FI_ADDR_UNSPEC, 0, 0, &in));
    closing.send(out, closing.insert(name_of(successor)));
    closing.done(&out);
    opening.done(&in);
    CHECK(in == out);
}

TEST_CASE("an idle endpoint learns that its device has been removed, and can sleep", "[kernel][bad input]") {
    if (!in_launch({"--fault", "removal,at=1"})) return;
    const CapturedStderr captured;
    const size_t before = hung_up_descriptors();
    Pair pair;
    Buffer out = pattern(small);
    pair.a.send(out, pair.to_b);
    CHECK(pair.a.result(&out).err == FI_ECANCELED);
    until([&] {
        const std::string text = captured.text(), notice = "an EFA device has stopped answering";
        return text.find(notice) != text.rfind(notice) && hung_up_descriptors() == before;
    });
    pair.b.send(out, pair.to_a);
    CHECK(pair.b.result(&out).err == FI_ECANCELED);
}

TEST_CASE("operations end when their queue pair has stopped and flushes nothing", "[kernel][bad input]") {
    const Setting patient("FI_SRD_TIMEOUT_MS", "0");
    if (!in_launch({"--fault", "link-down,at=1", "--timeout-ms", "0"})) return;
    const Interception query(IB_USER_VERBS_CMD_QUERY_QP, [](const auto& run, void* response) {
        constexpr uint8_t send_queue_error = 5;
        const int error = run();
        static_cast<ib_uverbs_query_qp_resp*>(response)->qp_state = send_queue_error;
        return error;
    });
    Process peer = other_host();
    Node node;
    Buffer out = pattern(small);
    node.send(out, node.insert(peer.name()));
    CHECK(node.result(&out).err == FI_ECANCELED);
}

TEST_CASE("a region that the device will never take opens, and travels in sends", "[kernel][bad input]") {
    if (!in_launch()) return;
    const int refusal = GENERATE(EOPNOTSUPP, EINVAL);  // as for a DAX file, and for one that is too long
    Pair pair(device_rma);
    Buffer memory(medium);
    std::optional<Region> region;
    {
        const Interception registration(IB_USER_VERBS_CMD_REG_MR,
                                        [&](const auto&, void*) { return refusal; });
        region.emplace(pair.b, memory);
    }
    CHECK(try_write(pair.a, region->at(pair.to_b), medium) == succeeded);
    CHECK(memory == pattern(medium));
    CHECK(pair.a.stat("efa_rdma_writes") == 0);
}

TEST_CASE("a caller for which no address handle is left gets an error, and later a link",
          "[kernel][bad input]") {
    const Setting level("FI_LOG_LEVEL", "warn"), impatient("FI_SRD_TIMEOUT_MS", "300");
    if (!in_launch({"--max-ah", "1"})) return;
    Process first = other_host(), second = other_host();
    Node node;
    fi_addr_t address = node.insert(first.name());
    const CapturedStderr captured;
    second.learn(node);
    const auto send = [](Child& child) {
        child.message = pattern(small);
        child.node.send(child.message, child.parent);
        return child.node.result(&child.message).err;
    };
    CHECK(second.run(send) != 0);
    CHECK(contains(captured.text(), "max_ah is 1"));
    OK(fi_av_remove(node.av, &address, 1, 0));
    CHECK(second.run(send) == 0);
}

TEST_CASE("a domain without a registration cache says why", "[kernel]") {
    const Setting level("FI_LOG_LEVEL", "info"), off("FI_MR_CACHE_MAX_COUNT", "0");
    if (!in_launch()) return;
    const CapturedStderr captured;
    const Node node;
    CHECK(contains(captured.text(), "the registration cache is off"));
}
