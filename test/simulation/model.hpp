// The reference model: what a program may expect of the operations that it posts. It knows nothing of
// packets, and judges only completions and memory.
#pragma once

#include <map>
#include <stdexcept>

#include "simulation/host.hpp"

namespace srd::test {

struct Objection : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// One life of an endpoint. Its memory outlasts it, so that the model can still look there.
struct Process {
    std::size_t number;
    Address address;
    std::unique_ptr<SimulatedHost> host;  // null once it has died
    Time died_at = never;
    std::uint64_t counter = 0;  // the target of every fetch-add
};

struct Operation {
    enum class Kind { send, receive, write, read, fetch_add };

    Kind kind;
    Process* owner;
    Process* peer;  // null for a receive from anyone
    std::size_t size = 0;
    std::uint64_t flags = FI_COMPLETION;
    bool tagged = false;
    std::uint64_t tag = 0;
    std::uint64_t ignore = 0;
};

class Model {
public:
    struct Tally {
        std::uint64_t operations = 0;
        std::uint64_t failures = 0;  // all excused
        std::uint64_t resends = 0;
        std::uint64_t duplicates = 0;
    };

    // All that follows may throw an Objection, and so may the simulation while it runs these processes.
    Model(Simulation& simulation, bool verbose) : simulation_(simulation), verbose_(verbose) {}

    // It and the living learn each other's addresses.
    Process& start(const Address& address, std::size_t mtu, const Settings& settings);
    void kill(Process& process);
    // The two are cut off from each other for so long that they may give up.
    void excuse(const Place& one, const Place& other, Time until);

    void post(const Operation& operation);
    // From now on the process has a receive posted for any message.
    void receive_everything(Process& process, std::size_t size);
    // Once the network is quiet: checks what only the whole history shows.
    Tally conclude();

    void note(const std::string& event) const;

private:
    enum class Outcome { pending, succeeded, failed, cancelled };
    struct Record : Operation {
        std::size_t id;
        Time posted_at;
        Outcome outcome = Outcome::pending;
        std::vector<std::byte> local, remote;
        Record* match = nullptr;  // of a send and a receive, each other
        std::uint64_t fetched = 0;
        bool noticed = false;  // a write has made its completion at the target
        bool renewed = false;
    };

    rdm::RemoteRequest request_for(Record& record);
    void on_completion(Process& process, const rdm::Completion& completion, const rdm::Failure& failure);
    void on_received(Record& receive, const rdm::Completion& completion, const rdm::Failure& failure);
    void on_written(Process& target, const rdm::Completion& completion);
    void on_success(Record& record);
    void on_failure(Record& record, Status status);
    void check_ending(Record& record);
    void check_matching(const Record& receive) const;
    void check_counter(const Process& target) const;

    static std::string describe(const Record& record);
    void require(bool condition, const Record& record, const char* otherwise) const;

    Simulation& simulation_;
    bool verbose_;
    Time began_ = simulation_.now();
    std::deque<Record> records_;
    std::deque<Process> processes_;
    // What the first posts to the second up to this time may fail.
    struct Excuse {
        Time until{};
        bool link_may_be_stale = false;
    };
    std::map<std::pair<Place, Place>, Excuse> excuses_;
    Tally tally_;
};

}  // namespace srd::test
