// Chooses, by timing them, among the ways to fetch a large payload from a process on this host.
//
// Which is fastest depends on the caches between the two cores, on the size, and on whether the peer is
// polling, and all of these change as a job runs. So the others get a short trial now and then.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/bytes.hpp"
#include "base/clock.hpp"

namespace srd::rdm {

class FetchPolicy {
public:
    enum Method : std::uint8_t {
        halves,  // one copy: we read the first half while the peer writes the second
        read,    // one copy, by us alone
        push,    // two copies through the ring, side by side
    };

    // The method for a transfer of this size, or nothing if it must wait for one to end.
    std::optional<Method> begin(std::size_t size, Time now) {
        SizeClass& sizes = class_of(size);
        // Different methods must not overlap, or each would be charged for the other's time.
        if (under_way_ > 0 && (sizes.current != method_ || under_way_ == max_under_way)) return std::nullopt;
        if (under_way_++ == 0) since_ = now;
        method_ = sizes.current;
        if (++sizes.transfers % run_length == 0) sizes.choose_next_run();
        return method_;
    }

    void end(Method method, std::size_t size, Time now) {
        --under_way_;
        const double sample =
            static_cast<double>((now - std::exchange(since_, now)).count()) / static_cast<double>(size + 1);
        Record& record = class_of(size).records[method];
        // One interruption must not decide.
        record.cost =
            record.cost == 0 ? sample : record.cost + (std::min(sample, 3 * record.cost) - record.cost) / 6;
    }

private:
    static constexpr unsigned run_length = 8;
    static constexpr unsigned max_under_way = 4;
    static constexpr double trial_spacing = 128;

    struct Record {
        double cost = 0;  // nanoseconds a byte; 0 until measured
        std::uint64_t last_run = 0;
    };

    struct SizeClass {
        std::array<Record, 3> records{};
        std::uint64_t transfers = 0;
        Method current = halves;

        void choose_next_run() {
            records[current].last_run = transfers;
            const auto cheaper = [](const Record& left, const Record& right) {
                return left.cost < right.cost;
            };
            const Record* best = std::min_element(records.begin(), records.end(), cheaper);
            // The worse a method was, the longer until it is tried again.
            const Record* due = std::find_if(records.begin(), records.end(), [&](const Record& other) {
                const double ratio = best->cost > 0 ? std::min(other.cost / best->cost, 8.0) : 8.0;
                return static_cast<double>(transfers - other.last_run) > trial_spacing * ratio * ratio;
            });
            current = static_cast<Method>((due != records.end() ? due : best) - records.data());
        }
    };

    SizeClass& class_of(std::size_t size) { return classes_[(size > 256 * KiB) + (size > 4 * MiB)]; }

    std::array<SizeClass, 3> classes_;
    unsigned under_way_ = 0;
    Method method_ = halves;  // of those
    Time since_{};            // the last transfer ended, or the first of these began
};

}  // namespace srd::rdm
