// What the objects of one opening of a device share: its name and state, its limits and its counts.
#pragma once

#include "host/ledger.hpp"

namespace efasim {

class Opening {
public:
    explicit Opening(unsigned device)
        : index_(device),
          state_(Ledger::current()->state_of(Config::current().host, device)),
          account_(Ledger::current()->open_account(Config::current().host, device)) {}

    unsigned index() const { return index_; }
    DeviceId id() const { return Config::current().device_id(index_); }
    Ledger::DeviceState& state() const { return state_; }

    void take(Resource resource, std::uint64_t limit, const char* objects) {
        if (!account_.take(resource, limit))
            srd::refuse(ENOMEM, "the host's processes hold all ", limit, ' ', objects, " of the device");
    }
    void give_back(Resource resource) { account_.give_back(resource); }

    void count(Count what, std::uint64_t amount = 1) {
        account_.add(what, amount);
        of_process_[static_cast<std::size_t>(what)] += amount;
    }
    static std::uint64_t count_of_process(Count what) { return of_process_[static_cast<std::size_t>(what)]; }
    static void forget_parents_counts() { of_process_ = {}; }

private:
    static inline constinit std::array<std::uint64_t, count_names.size()> of_process_{};

    unsigned index_;
    Ledger::DeviceState& state_;
    Ledger::Account account_;
};

}  // namespace efasim
