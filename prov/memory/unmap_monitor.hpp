// Learns from the kernel when an address stops meaning the page that it meant.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>

namespace srd {

struct AddressRange {
    std::uintptr_t begin;
    std::uintptr_t end;

    std::size_t size() const { return end - begin; }
    bool contains(AddressRange other) const { return begin <= other.begin && other.end <= end; }
    bool overlaps(AddressRange other) const { return begin < other.end && other.begin < end; }
    auto operator<=>(const AddressRange&) const = default;
};

// Any thread may call it.
class UnmapMonitor {
public:
    // How many changes a listener has seen.
    using Cursor = std::uint64_t;

    // A range can have only one userfaultfd, so a process has one monitor, which lasts as long as it does.
    // Throws if the kernel refuses.
    static UnmapMonitor& of_this_process();

    // False if these pages could be replaced without a report. Watches may overlap.
    virtual bool watch(AddressRange pages) = 0;
    // Undoes one watch().
    virtual void unwatch(AddressRange pages) = 0;

    // True if next_change() now knows of every change so far. False while another thread is in the middle of
    // one, and always in a forked child.
    virtual bool catch_up() = 0;
    // A listener that has fallen far behind is told that everything changed.
    virtual std::optional<AddressRange> next_change(Cursor& cursor) = 0;

protected:
    ~UnmapMonitor() = default;
};

}  // namespace srd
