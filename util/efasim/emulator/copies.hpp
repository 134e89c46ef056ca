// Counts the bytes that a CPU has to copy: those that the device moves to or from anywhere but the buffers
// which a benchmark has marked as its own, or an accelerator's memory.
#pragma once

#include <map>

#include "memory.hpp"

namespace efasim {

class Copies {
public:
    // Never destroyed, as the device is not.
    static Copies& of_process() {
        static auto* const copies = new Copies;
        return *copies;
    }

    void mark(Bytes buffer) { ends_[address_of(buffer.data())] = address_of(buffer.data()) + buffer.size(); }
    void count(std::size_t bytes) { bytes_ += bytes; }
    void count_unless_marked(Bytes moved) {
        const auto next = ends_.upper_bound(address_of(moved.data()));
        if (next == ends_.begin() || std::prev(next)->second < address_of(moved.data()) + moved.size())
            count(moved.size());
    }
    std::uint64_t bytes() const { return bytes_; }

private:
    std::map<std::uint64_t, std::uint64_t> ends_;  // by start
    std::uint64_t bytes_ = 0;
};

}  // namespace efasim
