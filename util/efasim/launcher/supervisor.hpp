#pragma once

#include <csignal>
#include <optional>
#include <string>
#include <vector>

#include "directory.hpp"

namespace efasim {

// Runs the command as a child that gets each signal once, whether it was sent to the launcher or to their
// process group. From its making on, the launcher takes no signal itself.
class Supervisor {
public:
    Supervisor();

    void start(const std::vector<std::string>& command, const LaunchDirectory& directory);
    // Gives the command's wait status.
    int wait();

private:
    // A process in the launcher's group that nobody names, so it has only the signals that all of them got.
    class Witness {
    public:
        Witness();
        Witness(const Witness&) = delete;
        ~Witness();

        // Whether it has had this signal since it was last asked.
        bool has_had(int signal) const;

    private:
        srd::Descriptor socket_;
        pid_t process_;
    };

    void relay(const siginfo_t& signal) const;
    bool went_to_group(const siginfo_t& signal) const;

    sigset_t all_{}, inherited_mask_{};
    sighandler_t inherited_action_;
    pid_t command_ = -1;
    std::optional<Witness> witness_;
};

}  // namespace efasim
