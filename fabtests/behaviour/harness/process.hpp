// A node in another process, which the test steers by handing it lambdas.
#pragma once

#include <sys/types.h>

#include <type_traits>

#include "harness/node.hpp"

namespace behaviour {

// What lives in the child.
struct Child {
    static constexpr size_t memory_size = 2 * MiB;

    explicit Child(const Options& options) : node(options) {}

    Buffer memory{memory_size};
    Buffer message;  // For an operation that outlives the lambda that posts it.
    Node node;
    Region region{node, memory};
    fi_addr_t parent = FI_ADDR_NOTAVAIL;
};

// Between lambdas the child polls its node. Make a process before the test's own nodes, unless the point is
// to fork with endpoints open.
class Process {
public:
    explicit Process(const Options& options = {});
    // `prepare` runs in the child before it opens its node.
    Process(const std::function<void()>& prepare, const Options& options);
    // A fresh copy of this program, which `command` must bring to serve_parent(). Its tasks may capture no
    // pointer, and its options may hold none.
    Process(const Options& options, const std::vector<std::string>& command);
    static void serve_parent();
    Process(const Process&) = delete;
    ~Process();

    // Runs `task(Child&)` in the child. Both have the same code, so the lambda travels as its bytes, and
    // must capture by value. It returns nothing or an integer; what it throws is thrown again here.
    template <class Task>
    uint64_t run(Task task, Where where = {}) {
        start(task);
        return finish(patience, where);
    }

    template <class Task>
    void start(Task task) {
        static_assert(std::is_trivially_copyable_v<Task> && sizeof task <= max_task_size);
        submit(&invoke<Task>, &task, sizeof task);
    }
    bool finished() const;
    uint64_t finish(Duration limit = patience, Where where = {});

    const Name& name() const { return greeting_.name; }
    // Has the child insert `node`, as Child::parent.
    void learn(const Node& node);
    // Has each insert the other, and passes a message each way. Returns the child's address.
    fi_addr_t connect(Node& node);
    // The start of Child::memory, for an initiator that knows the child as `peer`.
    Remote memory(fi_addr_t peer) const { return {peer, greeting_.memory.addr, greeting_.memory.key}; }
    bool holds(size_t size, uint64_t seed);  // Whether Child::memory starts with that pattern.
    bool untouched();
    uint64_t stat(const char* name);

    pid_t pid() const { return pid_; }
    void stop();
    void resume();
    void kill();
    // Waits for the child to end of its own accord, and returns its wait status.
    int wait(Where where = {});

private:
    static constexpr size_t max_task_size = 256;
    using Invoker = uint64_t (*)(const void* task, Child& child);
    struct Request;
    struct Reply;
    struct Greeting {
        Name name;
        Remote memory;
    };

    template <class Task>
    static uint64_t invoke(const void* bytes, Child& child) {
        const Task& task = *static_cast<const Task*>(bytes);
        if constexpr (std::is_void_v<decltype(task(child))>) {
            task(child);
            return 0;
        } else {
            return task(child);
        }
    }

    void submit(Invoker invoker, const void* task, size_t size);
    void begin(const std::function<void(int socket)>& body, const Options& options);
    [[noreturn]] static void serve(int socket);
    void signal(int number);

    pid_t pid_ = 0;
    int socket_ = -1;
    Greeting greeting_;
};

// Memory that this process shares with the children that it forks afterwards.
class SharedMemory {
public:
    explicit SharedMemory(size_t size);
    SharedMemory(const SharedMemory&) = delete;
    ~SharedMemory();
    void* data() const { return data_; }

private:
    void* data_;
    size_t size_;
};

// A field of /proc/PID/status that is a size, such as VmRSS, in bytes.
size_t memory_of(pid_t pid, const std::string& field);

// Runs `body` in a child that dies with this process. The caller reaps it.
pid_t spawn(const std::function<void()>& body);
[[noreturn]] void execute(std::vector<std::string> command);
int reap(pid_t pid, Where where = {});

}  // namespace behaviour
