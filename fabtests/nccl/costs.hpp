// What a stretch of transfers has cost this process: calls of the substitute CUDA library, and efasim's
// counts.
#pragma once

#include <dlfcn.h>

#include <map>
#include <string>

#include "cuda.hpp"

class Costs {
public:
    static Costs so_far() {
        CudaSubstituteCounts cuda{};
        cuda_substitute_counts(&cuda);
        Costs costs;
        costs.counts_ = {{"cuda_calls", cuda.calls}, {"cuda_copies", cuda.copies}};
        using Count = std::uint64_t(const char*);
        if (auto* const count = reinterpret_cast<Count*>(dlsym(RTLD_DEFAULT, "efasim_count"))) {
            for (const char* name : {"commands", "registrations", "doorbells", "packets", "copied_bytes"})
                costs.counts_[name] = count(name);
        }
        return costs;
    }

    // What efasim's device moves to or from other memory counts as copied.
    static void mark_buffer(const void* start, std::size_t size) {
        using Mark = void(const void*, std::size_t);
        if (auto* const mark = reinterpret_cast<Mark*>(dlsym(RTLD_DEFAULT, "efasim_mark_buffer")))
            mark(start, size);
    }

    void add_since(const Costs& before) {
        for (const auto& [name, count] : so_far().counts_) counts_[name] += count - before.counts_.at(name);
    }

    std::string text() const {
        std::string text;
        for (const auto& [name, count] : counts_) text += ' ' + name + '=' + std::to_string(count);
        return text;
    }

private:
    std::map<std::string, std::uint64_t> counts_;
};
