// What the processes of a launch share, in a file that each of them maps: the configuration, what they hold
// of each device, what they have done with it, and the faults that have struck.
#pragma once

#include <array>
#include <atomic>
#include <filesystem>
#include <string_view>
#include <vector>

#include "base/descriptor.hpp"
#include "config.hpp"

namespace efasim {

// Requests count once they have succeeded.
enum class Count {
    commands,
    registrations,
    doorbells,
    packets,  // of requests, as the device would cut them, and again for each retry
    sends,
    datagrams,
    reads,
    writes,
    receives,  // of sends and datagrams
    send_bytes,
    datagram_bytes,
    read_bytes,
    write_bytes,
    receive_bytes,
    served_read_bytes,  // as the target
    served_write_bytes,
    not_ready,  // requests that ended with status 10, which programs use to pace themselves
    failures,   // and those that ended with any other but a flush
    misuses,
};
inline constexpr std::array<std::string_view, 19> count_names{
    "commands",           "registrations", "doorbells",   "packets",       "sends",
    "datagrams",          "reads",         "writes",      "receives",      "send_bytes",
    "datagram_bytes",     "read_bytes",    "write_bytes", "receive_bytes", "served_read_bytes",
    "served_write_bytes", "not_ready",     "failures",    "misuses"};

// What a device has only so many of.
enum class Resource { protection_domains, regions, address_handles, completion_queues, queue_pairs };

class Ledger {
    struct Contents;
    struct Row;

public:
    static constexpr const char* file_name = "ledger";

    struct DeviceState {
        std::atomic<srd::Time> down_until;
        std::atomic<bool> removed;

        bool is_down(srd::Time now) const { return now < down_until.load(std::memory_order_relaxed); }
    };

    // One opening of a device. What it holds comes free when it or its process ends, and its counts stay.
    class Account {
    public:
        Account(const Account&) = delete;
        ~Account();

        // False if the device's processes hold `limit` already.
        [[nodiscard]] bool take(Resource resource, std::uint64_t limit);
        void give_back(Resource resource);
        // From one thread at a time.
        void add(Count count, std::uint64_t amount = 1);

    private:
        friend Ledger;
        Account(const Ledger& ledger, Row& row) : ledger_(ledger), row_(row) {}

        const Ledger& ledger_;
        Row& row_;
    };

    // Makes the file in a launch's directory.
    Ledger(const std::filesystem::path& root, const Config& config);
    explicit Ledger(const std::filesystem::path& root);
    // This process's, or null outside a launch. It keeps no descriptor until an account is opened.
    static const Ledger* current();

    const Config& config() const;
    DeviceState& state_of(unsigned host, unsigned device) const;
    std::atomic<std::uint64_t>& strikes_of(std::size_t fault) const;
    std::uint64_t total(Count count, std::optional<unsigned> host = {},
                        std::optional<unsigned> device = {}) const;

    // From one thread of a process at a time.
    Account open_account(unsigned host, unsigned device) const;
    // For a forked child, while its descriptors are still the parent's.
    void forget_parents_accounts() const;

private:
    Contents& contents() const { return *mapping_.as<Contents>(); }
    std::span<Row> rows() const;
    std::uint64_t held(const Row& like, Resource resource) const;
    bool lock(const Row& row, short type) const;
    void forget_the_dead() const;

    std::filesystem::path path_;
    srd::Mapping mapping_;
    // A row belongs to the process that has locked it. The kernel frees the lock, and a child does not
    // inherit it.
    mutable srd::Descriptor locks_;
    mutable std::vector<const Row*> own_rows_;
};

}  // namespace efasim
