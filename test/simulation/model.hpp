// The reference model: what a program may expect of the operations that it posts. It knows nothing of
// packets, and judges only completions and memory.
#pragma once

#include "simulation/excuses.hpp"

namespace srd::test {

class Model {
public:
    struct Tally {
        std::uint64_t operations = 0;
        std::uint64_t failures = 0;  // all excused
        std::uint64_t failed_allocations = 0;
        std::uint64_t resends = 0;
        std::uint64_t duplicates = 0;
    };
    enum class Side { local, remote };

    // All that follows may throw an Objection, and so may the simulation while it runs these processes.
    Model(Simulation& simulation, bool verbose) : simulation_(simulation), verbose_(verbose) {}

    // It and the living learn each other's addresses.
    Process& start(const Address& address, std::size_t mtu, const Settings& settings);
    void kill(Process& process);
    // `then` follows once it has closed, unless it is killed first.
    void close(Process& process, std::function<void()> then);
    void excuse(const Place& one, const Place& other, Time until) { excuses_.add(one, other, until); }

    void remove_address(Process& process, const Process& peer);
    void insert_address(Process& process, const Process& peer);

    void post(const Operation& operation);
    // From now on the process has a receive posted for any message.
    void receive_everything(Process& process, std::size_t size);
    std::size_t operations() const { return records_.size(); }
    // These do nothing where the program could not make the call. A region is closed once that gives true.
    void cancel(std::size_t id);
    void cancel_receives(const std::function<bool(const Record&)>& which);
    bool close_region(std::size_t id, Side side);

    // Once the network is quiet.
    Tally conclude();

    void note(const std::string& event) const;

private:
    rdm::RemoteRequest request_for(Record& record);
    void end(Process& process);
    void on_closed(Process& process);
    void on_completion(Process& process, const rdm::Completion& completion, const rdm::Failure& failure);
    void on_received(Record& receive, const rdm::Completion& completion, const rdm::Failure& failure);
    void on_late_failure(Process& process, const rdm::Completion& completion, const rdm::Failure& failure);
    void on_written(Process& target, const rdm::Completion& completion);
    void on_success(Record& record);
    void on_failure(Record& record, Status status);
    void check_fence(const Record& record) const;
    void check_idle(Process& process) const;

    Simulation& simulation_;
    bool verbose_;
    Time began_ = simulation_.now();
    std::deque<Record> records_;
    std::deque<Process> processes_;
    Excuses excuses_;
    std::size_t completions_ = 0;
    Tally tally_;
};

}  // namespace srd::test
