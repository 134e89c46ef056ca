// Offloading a reaction to the provider.
//
// The target arms a chain and goes to sleep outside libfabric. The initiator sends it four messages. The
// fourth fires two pieces of deferred work: one sets a second counter to an agreed value, which wakes a
// waiting thread, and one sends the initiator a notice. The target polls nothing.
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_trigger.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace {

constexpr int message_count = 4;
constexpr uint64_t agreed_value = 42;
constexpr int timeout_ms = 20'000;

void expect(bool condition, const char* what) {
    if (condition) return;
    fprintf(stderr, "offload: expected %s\n", what);
    exit(1);
}

void check(ssize_t result, const char* call) {
    if (result >= 0) return;
    fprintf(stderr, "offload: %s: %s\n", call, fi_strerror(static_cast<int>(-result)));
    exit(1);
}
#define CHECK(call) check(call, #call)

// An endpoint whose completions go to counters. It learns its peer's address over `channel`.
struct Endpoint {
    Endpoint(int channel, fi_progress progress) {
        fi_info* hints = fi_allocinfo();
        hints->fabric_attr->prov_name = strdup("srd");
        hints->ep_attr->type = FI_EP_RDM;
        hints->caps = FI_MSG | FI_TRIGGER;
        hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
        hints->domain_attr->threading = FI_THREAD_SAFE;
        hints->domain_attr->data_progress = progress;
        CHECK(fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints, &info));
        fi_freeinfo(hints);

        fi_av_attr av_attr{};
        fi_cq_attr cq_attr{};
        fi_cntr_attr counter_attr{.wait_obj = FI_WAIT_UNSPEC};
        CHECK(fi_fabric(info->fabric_attr, &fabric, nullptr));
        CHECK(fi_domain(fabric, info, &domain, nullptr));
        CHECK(fi_av_open(domain, &av_attr, &av, nullptr));
        CHECK(fi_cq_open(domain, &cq_attr, &cq, nullptr));
        CHECK(fi_cntr_open(domain, &counter_attr, &received, nullptr));
        CHECK(fi_cntr_open(domain, &counter_attr, &alarm, nullptr));
        CHECK(fi_endpoint(domain, info, &ep, nullptr));
        CHECK(fi_ep_bind(ep, &av->fid, 0));
        CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION));
        CHECK(fi_ep_bind(ep, &received->fid, FI_RECV));
        CHECK(fi_enable(ep));

        char name[64] = {};
        size_t size = sizeof name;
        CHECK(fi_getname(&ep->fid, name, &size));
        expect(write(channel, name, size) > 0 && read(channel, name, size) > 0, "the peer's address");
        expect(fi_av_insert(av, name, 1, &peer, 0, nullptr) == 1, "a valid address");
    }

    ~Endpoint() {
        for (fid* object :
             {&ep->fid, &alarm->fid, &received->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid}) {
            CHECK(fi_close(object));
        }
        fi_freeinfo(info);
    }

    fi_info* info;
    fid_fabric* fabric;
    fid_domain* domain;
    fid_av* av;
    fid_cq* cq;
    fid_cntr* received;
    fid_cntr* alarm;
    fid_ep* ep;
    fi_addr_t peer;
};

void run_target(int channel) {
    // Automatic progress is what runs the chain while this process sleeps.
    Endpoint self(channel, FI_PROGRESS_AUTO);
    int inbox[message_count] = {};
    for (int& slot : inbox) CHECK(fi_recv(self.ep, &slot, sizeof slot, nullptr, FI_ADDR_UNSPEC, nullptr));

    // At the fourth message, set the alarm.
    fi_op_cntr set_alarm{.cntr = self.alarm, .value = agreed_value};
    fi_deferred_work wake{.threshold = message_count,
                          .triggering_cntr = self.received,
                          .op_type = FI_OP_CNTR_SET,
                          .op = {.cntr = &set_alarm}};
    CHECK(fi_control(&self.domain->fid, FI_QUEUE_WORK, &wake));

    // Then send a notice. Its buffer is read only when it fires, so it can carry what has arrived by then.
    const iovec contents{inbox, sizeof inbox};
    fi_op_msg send_notice{.ep = self.ep, .msg = {.msg_iov = &contents, .iov_count = 1, .addr = self.peer}};
    fi_deferred_work notify{.threshold = message_count,
                            .triggering_cntr = self.received,
                            .op_type = FI_OP_SEND,
                            .op = {.msg = &send_notice}};
    send_notice.msg.context = &notify.context;
    CHECK(fi_control(&self.domain->fid, FI_QUEUE_WORK, &notify));

    std::thread waiter([&] {
        CHECK(fi_cntr_wait(self.alarm, agreed_value, timeout_ms));
        expect(fi_cntr_read(self.alarm) == agreed_value, "the agreed value");
        printf("target: woken with the counter at %d\n", static_cast<int>(agreed_value));
    });

    // Say that the chain is armed, and sleep in read() until the initiator hangs up.
    char byte = 0;
    expect(write(channel, &byte, 1) == 1 && read(channel, &byte, 1) == 0, "the initiator to hang up");
    waiter.join();
}

void run_initiator(int channel) {
    Endpoint self(channel, FI_PROGRESS_MANUAL);
    int notice[message_count] = {};
    CHECK(fi_recv(self.ep, notice, sizeof notice, nullptr, FI_ADDR_UNSPEC, nullptr));
    char byte = 0;
    expect(read(channel, &byte, 1) == 1, "the target to arm its chain");

    for (int number = 1; number <= message_count; ++number) {
        expect(fi_cntr_wait(self.received, 1, 50) == -FI_ETIMEDOUT, "no notice before the last message");
        CHECK(fi_inject(self.ep, &number, sizeof number, self.peer));
        printf("initiator: sent message %d\n", number);
    }
    CHECK(fi_cntr_wait(self.received, 1, timeout_ms));
    for (int i = 0; i < message_count; ++i) expect(notice[i] == i + 1, "the notice to list the messages");
    printf("initiator: the sleeping target sent its notice\n");
}

}  // namespace

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    int channel[2];
    expect(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) == 0, "a socket pair");
    const pid_t target = fork();
    expect(target >= 0, "fork to succeed");
    if (target == 0) {
        close(channel[0]);
        run_target(channel[1]);
        return 0;
    }
    close(channel[1]);
    run_initiator(channel[0]);
    close(channel[0]);
    int status = 0;
    expect(waitpid(target, &status, 0) == target && status == 0, "the target to succeed");
}
