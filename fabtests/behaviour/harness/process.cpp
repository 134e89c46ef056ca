#include "harness/process.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>

namespace {
bool in_child = false;
}

// Children exit with endpoints open on purpose, which is no leak.
extern "C" int __lsan_is_turned_off() { return in_child; }  // NOLINT(bugprone-reserved-identifier)

namespace behaviour {

struct Process::Request {
    Invoker invoker;
    alignas(16) char task[max_task_size];
};

struct Process::Reply {
    uint64_t value;
    char error[512];
};

namespace {

bool readable(int socket) {
    pollfd entry{socket, POLLIN};
    return poll(&entry, 1, 0) > 0;
}

template <class T>
void put(int socket, const T& record) {
    if (send(socket, &record, sizeof record, MSG_NOSIGNAL) < 0) fail("the other process has ended");
}

template <class T>
T get(int socket, Duration limit, Where where = {}) {
    until([&] { return readable(socket); }, limit, where);
    T record;
    if (recv(socket, &record, sizeof record, 0) != sizeof record) fail("the other process has ended", where);
    return record;
}

}  // namespace

SharedMemory::SharedMemory(size_t size)
    : data_(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)), size_(size) {
    if (data_ == MAP_FAILED) fail("cannot map shared memory");
}

SharedMemory::~SharedMemory() { munmap(data_, size_); }

pid_t spawn(const std::function<void()>& body) {
    fflush(nullptr);  // Or a child that calls exit() prints our buffered output again.
    const pid_t pid = fork();
    if (pid < 0) fail("cannot fork");
    if (pid > 0) return pid;

    in_child = true;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Node::forget_all();
    try {
        body();
    } catch (const std::exception& error) {
        fprintf(stderr, "in a child process: %s\n", error.what());
        _exit(1);
    }
    _exit(0);
}

int reap(pid_t pid, Where where) {
    int status = 0;
    until([&] { return waitpid(pid, &status, WNOHANG) == pid; }, patience, where);
    return status;
}

Process::Process(const Options& options) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) fail("no socket pair");
    pid_ = spawn([&] {
        close(ends[0]);
        socket_ = ends[1];
        serve(options);
    });
    close(ends[1]);
    socket_ = ends[0];
    try {
        greeting_ = get<Greeting>(socket_, patience);
    } catch (...) {
        kill();
        close(socket_);
        throw;
    }
}

Process::~Process() {
    kill();
    close(socket_);
}

void Process::serve(const Options& options) {
    Child child(options);
    put(socket_, Greeting{child.node.name(), child.region.at(FI_ADDR_NOTAVAIL)});
    for (;;) {
        const auto request = get<Request>(socket_, 10min);
        Reply reply{};
        try {
            reply.value = request.invoker(request.task, child);
        } catch (const std::exception& error) {
            snprintf(reply.error, sizeof reply.error, "%s", error.what());
        }
        put(socket_, reply);
    }
}

void Process::submit(Invoker invoker, const void* task, size_t size) {
    Request request{invoker};
    memcpy(request.task, task, size);
    put(socket_, request);
}

bool Process::finished() const { return readable(socket_); }

uint64_t Process::finish(Duration limit, Where where) {
    const auto reply = get<Reply>(socket_, limit, where);
    if (reply.error[0]) fail(std::string("in the child: ") + reply.error, where);
    return reply.value;
}

void Process::learn(const Node& node) {
    run([name = node.name()](Child& child) { child.parent = child.node.insert(name); });
}

fi_addr_t Process::connect(Node& node) {
    learn(node);
    const fi_addr_t address = node.insert(name());
    start([](Child& child) {
        Buffer echo(8);
        child.node.receive(echo);
        child.node.done(&echo);
        child.node.send(echo, child.parent, 0, FI_TRANSMIT_COMPLETE);
        child.node.done(&echo);
    });
    Buffer out(8), in(8);
    node.receive(in);
    node.send(out, address, 0, FI_TRANSMIT_COMPLETE);
    node.done(&out);
    node.done(&in);
    finish();
    return address;
}

bool Process::holds(size_t size, uint64_t seed) {
    return run([=](Child& child) { return child.memory.slice(0, size) == pattern(size, seed); });
}

bool Process::untouched() {
    return run([](Child& child) { return child.memory.untouched(); });
}

uint64_t Process::stat(const char* name) {
    return run([=](Child& child) { return child.node.stat(name); });  // A literal has one address in both.
}

void Process::signal(int number) {
    if (pid_ > 0) ::kill(pid_, number);
}

void Process::stop() {
    signal(SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
}

void Process::resume() { signal(SIGCONT); }

void Process::kill() {
    signal(SIGKILL);
    if (pid_ > 0) waitpid(std::exchange(pid_, 0), nullptr, 0);
}

int Process::wait(Where where) {
    const int status = reap(pid_, where);
    pid_ = 0;
    return status;
}

}  // namespace behaviour
