#pragma once

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "harness.hpp"

namespace efasim::test {

// A forked process with a node of its own, which aims at `parent`.
class Child {
public:
    Child(Node& parent, const std::function<void(Node&)>& body, const Setup& setup = {}) {
        int ends[2];
        REQUIRE(::pipe(ends) == 0);
        const srd::Descriptor input(ends[0]);
        srd::Descriptor output(ends[1]);
        const Name parent_name = parent.name();
        if ((pid_ = ::fork()) == 0) {
            try {
                Node node(setup);
                node.aim_at(parent_name);
                offer_ = {node.name(), node.buffer(node.memory.size())};
                if (::write(output.get(), &offer_, sizeof offer_) > 0) body(node);
                ::_exit(0);
            } catch (...) {
                ::_exit(1);
            }
        }
        output = {};
        REQUIRE(::read(input.get(), &offer_, sizeof offer_) == sizeof offer_);
        parent.aim_at(offer_.name);
    }
    ~Child() {
        ::kill(pid_, SIGKILL);
        ::waitpid(pid_, nullptr, 0);
    }

    const ibv_sge& memory() const { return offer_.memory; }
    bool succeeds_within(srd::Duration patience) const {
        siginfo_t ending{};
        for (const srd::Time limit = srd::Clock::now() + patience;
             ending.si_pid == 0 && srd::Clock::now() < limit;) {
            std::this_thread::sleep_for(1ms);
            ::waitid(P_PID, pid_, &ending, WEXITED | WNOHANG | WNOWAIT);
        }
        return ending.si_code == CLD_EXITED && ending.si_status == 0;
    }
    void stop() const {
        ::kill(pid_, SIGSTOP);
        ::waitpid(pid_, nullptr, WUNTRACED);
    }

private:
    pid_t pid_;
    struct {
        Name name;
        ibv_sge memory;
    } offer_{};
};

inline void sleep_on(Node& /*node*/) { std::this_thread::sleep_for(30s); }

}  // namespace efasim::test
