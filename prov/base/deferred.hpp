// Jobs that may block, such as registering memory. They are queued under a worker's lock, and run by its
// holder once that has let go of it, who then polls again.
#pragma once

#include <functional>
#include <utility>
#include <vector>

namespace srd {

class Deferred {
public:
    // It throws nothing, and touches only what it holds and what lasts as long as the domain.
    using Job = std::function<void()>;

    bool empty() const { return jobs_.empty(); }
    void add(Job job) { jobs_.push_back(std::move(job)); }
    std::vector<Job> take() { return std::exchange(jobs_, {}); }

private:
    std::vector<Job> jobs_;
};

}  // namespace srd
