// Hands a report to each srd-stat that connects, one at a time and without ever waiting for it.
#pragma once

#include <functional>

#include "base/descriptor.hpp"

namespace srd::rdm {

class StatServer {
public:
    // A listener's name is this, the process id, a slash and a random number.
    static std::string name_prefix() { return concat("srd-stat/", ::geteuid(), '/'); }

    // If it cannot listen, it logs why and does nothing.
    StatServer();
    ~StatServer();

    // Call serve() after sleeping on this descriptor until no later than deadline().
    pollfd interest() const;
    Time deadline() const;
    // A report that is empty is asked for again soon.
    void serve(bool ready, const std::function<std::string()>& report);

private:
    void accept();
    bool awaits_report() const { return reader_ && unsent_.empty(); }
    void hang_up();

    Descriptor listener_;
    Descriptor reader_;
    std::string unsent_;
    Time deadline_ = never;  // otherwise the listener is left alone until then
};

}  // namespace srd::rdm
