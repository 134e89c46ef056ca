// The ranks' processes, as their supervisor sees them. A rank that fails, or takes too long, throws here.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <functional>
#include <memory>
#include <vector>

#include "board.hpp"

namespace stress {

// An object that forked children share.
template <class T>
std::shared_ptr<T> make_shared_with_children() {
    void* memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    return {new (memory) T{}, [](T* object) { munmap(object, sizeof(T)); }};
}

class Job {
public:
    // Returns once every rank knows every other.
    Job(Plan plan, Totals& totals);
    Job(const Job&) = delete;
    ~Job();

    void let_run(Duration period);
    // These two return once the survivors have finished with the rank.
    void kill(unsigned rank);
    void close_abruptly(unsigned rank);
    void restart(unsigned rank);
    void suspend(unsigned rank, Duration period);
    // For three timeouts, without a call to libfabric.
    void compute(unsigned rank);

    // Unless the plan has a number of rounds, every pair holds one more.
    void finish();

    std::size_t resident_bytes(unsigned rank) const;
    std::size_t descriptors(unsigned rank) const;

private:
    void start(unsigned rank);
    void end(unsigned rank, const std::function<void()>& cause);
    void await(const char* what, const std::function<bool()>& condition);
    void reap();

    const Plan plan_;
    Totals& totals_;
    std::shared_ptr<Board> board_ = make_shared_with_children<Board>();
    std::vector<pid_t> processes_;  // 0 once reaped
};

}  // namespace stress
