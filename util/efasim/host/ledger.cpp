#include "ledger.hpp"

#include <fcntl.h>

#include <cstdlib>

namespace efasim {

struct alignas(srd::cache_line) Ledger::Row {
    std::atomic<std::uint32_t> place;  // 0 until the row is first used, and then for good
    std::array<std::atomic<std::uint32_t>, 5> held;
    std::array<std::atomic<std::uint64_t>, count_names.size()> counts;
};

struct Ledger::Contents {
    Config config;
    std::array<std::array<DeviceState, Config::max_devices>, Config::max_hosts> states;
    std::array<std::atomic<std::uint64_t>, Config::max_faults> strikes;
    std::array<Row, 1 << 14> rows;
};

namespace {

constexpr std::uint32_t row_place(unsigned host, unsigned device) {
    return host * Config::max_devices + device + 1;
}

srd::Descriptor open_ledger(const std::filesystem::path& path, int flags = 0) {
    return srd::Descriptor(
        srd::checked(::open(path.c_str(), O_RDWR | O_CLOEXEC | flags, 0600), path.c_str()));
}

}  // namespace

Ledger::Ledger(const std::filesystem::path& root, const Config& config) : path_(root / file_name) {
    const srd::Descriptor file = open_ledger(path_, O_CREAT | O_EXCL);
    srd::checked(::ftruncate(file.get(), sizeof(Contents)), path_.c_str());
    mapping_ = srd::Mapping(sizeof(Contents), file.get());
    contents().config = config;
}

Ledger::Ledger(const std::filesystem::path& root)
    : path_(root / file_name), mapping_(sizeof(Contents), open_ledger(path_).get()) {}

// Never destroyed, since libraries close their devices from destructors of their own.
const Ledger* Ledger::current() {
    static const Ledger* const ledger = []() -> const Ledger* {
        try {
            const char* const root = std::getenv(Config::root_variable);
            return root ? new Ledger(root) : nullptr;
        } catch (const srd::Error&) {
            return nullptr;
        }
    }();
    return ledger;
}

const Config& Ledger::config() const { return contents().config; }

Ledger::DeviceState& Ledger::state_of(unsigned host, unsigned device) const {
    return contents().states.at(host).at(device);
}

std::atomic<std::uint64_t>& Ledger::strikes_of(std::size_t fault) const {
    return contents().strikes.at(fault);
}

std::span<Ledger::Row> Ledger::rows() const {
    const std::span<Row> all = contents().rows;
    return {all.begin(), std::ranges::find(all, 0U, [](const Row& row) { return row.place.load(); })};
}

std::uint64_t Ledger::total(Count count, std::optional<unsigned> host, std::optional<unsigned> device) const {
    std::uint64_t sum = 0;
    for (const Row& row : rows()) {
        const unsigned its_host = (row.place - 1) / Config::max_devices,
                       its_device = (row.place - 1) % Config::max_devices;
        if (host.value_or(its_host) == its_host && device.value_or(its_device) == its_device)
            sum += row.counts[static_cast<std::size_t>(count)];
    }
    return sum;
}

bool Ledger::lock(const Row& row, short type) const {
    struct flock range {
        .l_type = type, .l_start = &row - contents().rows.data(), .l_len = 1
    };
    return ::fcntl(locks_.get(), F_SETLK, &range) == 0;
}

Ledger::Account Ledger::open_account(unsigned host, unsigned device) const {
    own_rows_.reserve(own_rows_.size() + 1);
    if (own_rows_.empty()) locks_ = open_ledger(path_);
    const std::uint32_t place = row_place(host, device);
    for (Row& row : contents().rows) {
        std::uint32_t found = 0;
        if (!row.place.compare_exchange_strong(found, place) && found != place) continue;
        if (std::ranges::count(own_rows_, &row) > 0 || !lock(row, F_WRLCK)) continue;
        for (auto& held : row.held) held = 0;
        own_rows_.push_back(&row);
        return {*this, row};
    }
    srd::refuse(ENOMEM, "the launch has too many openings of its devices");
}

void Ledger::forget_parents_accounts() const {
    own_rows_.clear();
    locks_ = {};
}

std::uint64_t Ledger::held(const Row& like, Resource resource) const {
    std::uint64_t sum = 0;
    for (const Row& row : rows()) {
        if (row.place == like.place) sum += row.held[static_cast<std::size_t>(resource)];
    }
    return sum;
}

void Ledger::forget_the_dead() const {
    for (Row& row : rows()) {
        if (std::ranges::count(own_rows_, &row) > 0 || !lock(row, F_WRLCK)) continue;
        for (auto& held : row.held) held = 0;
        lock(row, F_UNLCK);
    }
}

Ledger::Account::~Account() {
    for (auto& held : row_.held) held = 0;
    ledger_.lock(row_, F_UNLCK);
    std::erase(ledger_.own_rows_, &row_);
    if (ledger_.own_rows_.empty()) ledger_.locks_ = {};
}

bool Ledger::Account::take(Resource resource, std::uint64_t limit) {
    ++row_.held[static_cast<std::size_t>(resource)];
    if (ledger_.held(row_, resource) <= limit) return true;
    ledger_.forget_the_dead();
    if (ledger_.held(row_, resource) <= limit) return true;
    give_back(resource);
    return false;
}

void Ledger::Account::give_back(Resource resource) { --row_.held[static_cast<std::size_t>(resource)]; }

void Ledger::Account::add(Count count, std::uint64_t amount) {
    std::atomic<std::uint64_t>& value = row_.counts[static_cast<std::size_t>(count)];
    value.store(value.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace efasim
