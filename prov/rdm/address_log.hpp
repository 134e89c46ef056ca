// A named address vector is a log of its changes, which the processes that have it open share. Each reader
// applies them to a table of its own, and so all come to the same indices.
#pragma once

#include <atomic>

#include "memory/user_segment.hpp"
#include "rdm/address_table.hpp"

namespace srd::rdm {

struct AddressChange {
    enum class Kind : std::uint64_t { insert, remove, set_id };

    // Gives the index.
    fi_addr_t apply_to(AddressTable& table, DeviceResource handle = {}) const;

    Kind kind;
    fi_addr_t index = FI_ADDR_NOTAVAIL;  // but for an insert
    fi_addr_t id = FI_ADDR_NOTAVAIL;
    Name name;
};

class AddressLog {
public:
    static constexpr std::size_t capacity = 1 << 20, max_name_size = 255;

    // All who open it must agree on these.
    struct Attributes {
        std::uint32_t type = 0;  // 0 takes whichever it has
        std::uint32_t address_format = 0;
        std::uint32_t context_bits = 0;
        std::uint32_t user_ids = 0;

        bool operator==(const Attributes&) const = default;
    };

    // It is made if need be, with `usual_type` if the attributes have none, unless it is only to be read.
    AddressLog(std::string_view domain, std::string_view name, Attributes attributes,
               std::uint32_t usual_type, bool read_only);

    const Attributes& attributes() const;
    // Each index that has been in use, at that index.
    fi_addr_t* indices() const;

    std::span<const AddressChange> changes() const;
    // Keeps other writers out, for what follows.
    std::unique_lock<SharedMutex> lock() const;
    void require_room(std::size_t changes) const;
    void append(const AddressChange& change, fi_addr_t index);

private:
    struct Contents;

    UserSegment segment_;
};

// One reader's table. Its owner keeps other threads out.
class AddressMirror {
public:
    AddressMirror(const AddressLog& log, Device& device)
        : log_(log), device_(device), table_(log.attributes().user_ids != 0, log.attributes().context_bits) {}

    AddressTable& table() { return table_; }
    void catch_up();
    // For a change that its owner has applied, and appended.
    void skip() { ++applied_; }

private:
    const AddressLog& log_;
    Device& device_;
    AddressTable table_;
    std::size_t applied_ = 0;
};

}  // namespace srd::rdm
