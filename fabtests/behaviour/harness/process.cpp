#include "harness/process.hpp"

#include <dlfcn.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

namespace {
bool in_child = false;
}

// Children exit with endpoints open on purpose, which is no leak.
extern "C" int __lsan_is_turned_off() { return in_child; }  // NOLINT(bugprone-reserved-identifier)

namespace behaviour {

struct Process::Request {
    uintptr_t invoker;  // From code_origin().
    alignas(16) char task[max_task_size];
};

struct Process::Reply {
    uint64_t value;
    char error[512];
};

namespace {

constexpr const char* socket_variable = "SRD_TEST_PARENT";

// Each copy of the program is loaded at another address.
uintptr_t code_origin() { return reinterpret_cast<uintptr_t>(&code_origin); }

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

size_t memory_of(pid_t pid, const std::string& field) {
    std::ifstream status("/proc/" + std::to_string(pid) + "/status");
    for (std::string line; std::getline(status, line);) {
        if (line.starts_with(field + ":")) return std::stoul(line.substr(field.size() + 1)) * KiB;
    }
    fail("process " + std::to_string(pid) + " has no " + field);
}

// Before LLVM 18, ASan does not lock its allocator across a fork, so a child can inherit a lock that a thread
// held. Threads mostly take those as they start. The limit is for tests that keep one busy on purpose.
static void let_threads_settle() {
    if (!dlsym(RTLD_DEFAULT, "__asan_init")) return;
    const auto self = std::filesystem::read_symlink("/proc/thread-self").filename();
    const auto is_running = [&](const std::filesystem::directory_entry& task) {
        std::string status;
        std::getline(std::ifstream(task.path() / "stat"), status);
        return task.path().filename() != self && status.find(") S ") == std::string::npos;
    };
    const auto deadline = Clock::now() + std::chrono::seconds(2);
    while (std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/task"), is_running) &&
           Clock::now() < deadline)
        usleep(200);
}

pid_t spawn(const std::function<void()>& body) {
    let_threads_settle();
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

void execute(std::vector<std::string> command) {
    std::vector<char*> words(command.size() + 1);
    for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
    execv(words[0], words.data());
    fail("cannot run " + command[0]);
}

int reap(pid_t pid, Where where) {
    int status = 0;
    until([&] { return waitpid(pid, &status, WNOHANG) == pid; }, patience, where);
    return status;
}

Process::Process(const Options& options) { begin(serve, options); }

Process::Process(const std::function<void()>& prepare, const Options& options) {
    begin(
        [&](int socket) {
            prepare();
            serve(socket);
        },
        options);
}

Process::Process(const Options& options, const std::vector<std::string>& command) {
    begin(
        [&](int socket) {
            setenv(socket_variable, std::to_string(dup(socket)).c_str(), 1);
            execute(command);
        },
        options);
}

void Process::serve_parent() {
    const char* socket = getenv(socket_variable);
    if (!socket) fail("this process was not started by a test");
    in_child = true;
    serve(std::stoi(socket));
}

void Process::begin(const std::function<void(int socket)>& body, const Options& options) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) fail("no socket pair");
    pid_ = spawn([&] {
        close(ends[0]);
        body(ends[1]);
    });
    close(ends[1]);
    socket_ = ends[0];
    try {
        put(socket_, options);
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

void Process::serve(int socket) {
    Child child(get<Options>(socket, patience));
    put(socket, Greeting{child.node.name(), child.region.at(FI_ADDR_NOTAVAIL)});
    for (;;) {
        const auto request = get<Request>(socket, 10min);
        Reply reply{};
        try {
            reply.value = reinterpret_cast<Invoker>(code_origin() + request.invoker)(request.task, child);
        } catch (const std::exception& error) {
            snprintf(reply.error, sizeof reply.error, "%s", error.what());
        }
        put(socket, reply);
    }
}

void Process::submit(Invoker invoker, const void* task, size_t size) {
    Request request{reinterpret_cast<uintptr_t>(invoker) - code_origin()};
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
    std::array<char, 64> copy{};
    strncpy(copy.data(), name, copy.size() - 1);
    return run([=](Child& child) { return child.node.stat(copy.data()); });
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
