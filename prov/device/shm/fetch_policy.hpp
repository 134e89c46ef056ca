// Chooses, by timing them, among the ways to fetch a large payload from a process on this host.
//
// Which is fastest depends on the caches between the two cores, on the size, and on whether the peer is
// polling, and all of these change as a job runs. So the others get a short trial now and then.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "device/queue_pair.hpp"

namespace srd::shm {

class FetchPolicy {
public:
    // The method for a transfer of this size, or nothing if it must wait for one to end.
    std::optional<FetchMethod> begin(std::size_t size, Time now) {
        SizeClass& sizes = class_of(size);
        // Different methods must not overlap, or each would be charged for the other's time.
        if (under_way_ > 0 && (sizes.current != method_ || under_way_ == max_under_way)) return std::nullopt;
        if (under_way_++ == 0) since_ = now;
        method_ = sizes.current;
        ++sizes.transfers;
        if (--sizes.left_in_run == 0) sizes.choose_next_run();
        return method_;
    }

    void end(FetchMethod method, std::size_t size, Time now) {
        --under_way_;
        const double sample =
            static_cast<double>((now - std::exchange(since_, now)).count()) / static_cast<double>(size + 1);
        class_of(size).record_of(method).add(sample);
    }

private:
    static constexpr unsigned run_length = 8, trial_length = 4;
    static constexpr unsigned max_under_way = 4;
    static constexpr double trial_spacing = 128;

    struct Record {
        double cost = 0;  // nanoseconds a byte; 0 until measured
        std::uint64_t last_run = 0;
        unsigned samples = 0;

        // Page faults lengthen the first samples, and one interruption must not decide.
        void add(double sample) {
            if (samples < trial_length)
                cost = samples++ == 0 ? sample : std::min(cost, sample);
            else
                cost += sample < cost ? (sample - cost) / 3 : (std::min(sample, 3 * cost) - cost) / 6;
        }
    };

    struct SizeClass {
        std::array<Record, 3> records{};
        std::uint64_t transfers = 0;
        unsigned left_in_run = trial_length;
        FetchMethod current = FetchMethod::push;

        Record& record_of(FetchMethod method) { return records[static_cast<std::size_t>(method)]; }
        void choose_next_run() {
            record_of(current).last_run = transfers;
            const Record* best = std::ranges::min_element(records, {}, &Record::cost);
            // The worse a method was, the longer until it is tried again.
            // But not longer than the link has lived, since what came first may have been slow for that
            // reason.
            Record* const due = std::find_if(records.begin(), records.end(), [&](const Record& other) {
                const double ratio = best->cost > 0 ? std::min(other.cost / best->cost, 8.0) : 8.0;
                const auto waited = static_cast<double>(transfers - other.last_run);
                return &other != best &&
                       waited > std::min(trial_spacing * ratio * ratio,
                                         4.0 * static_cast<double>(other.last_run + run_length));
            });
            current = static_cast<FetchMethod>((due != records.end() ? due : best) - records.data());
            if (due != records.end()) due->samples = 0;
            left_in_run = record_of(current).samples == 0 ? trial_length : run_length;
        }
    };

    // A size that is new starts from what is known of the next smaller.
    SizeClass& class_of(std::size_t size) {
        const std::size_t index = (size > 256 * KiB) + (size > 4 * MiB);
        if (index > 0 && classes_[index].transfers == 0) classes_[index] = classes_[index - 1];
        return classes_[index];
    }

    std::array<SizeClass, 3> classes_;
    unsigned under_way_ = 0;
    FetchMethod method_ = FetchMethod::halves;  // of those
    Time since_{};                              // the last transfer ended, or the first of these began
};

}  // namespace srd::shm
