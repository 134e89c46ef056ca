// Workers that can be visited with no lock: a copy is a snapshot, which appending to the original leaves as
// it is.
#pragma once

#include <span>

#include "progress/worker.hpp"

namespace srd::progress {

class WorkerList {
public:
    explicit WorkerList(std::size_t capacity) : storage_(std::make_shared<std::vector<WorkerRef>>()) {
        storage_->reserve(capacity);
    }

    std::span<const WorkerRef> operator*() const { return workers_; }

    bool full() const { return workers_.size() == storage_->capacity(); }
    // For the original, unless it is full.
    void append(const WorkerRef& worker) {
        storage_->push_back(worker);
        workers_ = *storage_;
    }

private:
    std::shared_ptr<std::vector<WorkerRef>> storage_;
    std::span<const WorkerRef> workers_;
};

}  // namespace srd::progress
