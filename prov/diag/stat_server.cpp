#include "diag/stat_server.hpp"

#include "base/local_socket.hpp"
#include "base/log.hpp"
#include "base/random.hpp"

namespace srd::rdm {
namespace {

constexpr Duration patience = 1s;
constexpr int backlog = 16;  // small, since a stopped job collects connections

}  // namespace

StatServer::StatServer() {
    try {
        const local_socket::Name name(concat(name_prefix(), ::getpid(), '/', unguessable<std::uint32_t>()));
        listener_ = local_socket::listen_at(name, SOCK_STREAM, backlog);
    } catch (const Error& error) {
        log::warn("srd-stat will not see this domain: ", error.what());
    }
}

// Closing would not be enough while a forked child has copies of the descriptors.
StatServer::~StatServer() {
    hang_up();
    if (listener_) ::shutdown(listener_.get(), SHUT_RDWR);
}

pollfd StatServer::interest() const {
    if (reader_) return {awaits_report() ? -1 : reader_.get(), POLLOUT, 0};
    return {deadline_ == never ? listener_.get() : -1, POLLIN, 0};
}

Time StatServer::deadline() const { return awaits_report() ? Clock::now() + 1ms : deadline_; }

void StatServer::serve(bool ready, const std::function<std::string()>& report) {
    if (deadline_ != never && Clock::now() >= deadline_) return hang_up();
    if (!ready && !awaits_report()) return;
    if (!reader_) accept();
    if (awaits_report()) unsent_ = report();
    if (unsent_.empty()) return;
    const ssize_t sent = uncancelled(::send, reader_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno == EAGAIN) return;
    if (sent < 0 || unsent_.erase(0, sent).empty()) hang_up();
}

void StatServer::accept() {
    // Set first: if descriptors have run out this throws, and the listener stays readable.
    deadline_ = Clock::now() + patience;
    reader_ = local_socket::accept_from(listener_);
    if (!reader_) hang_up();
}

void StatServer::hang_up() {
    if (reader_) ::shutdown(reader_.get(), SHUT_RDWR);
    reader_ = {};
    std::string().swap(unsent_);
    deadline_ = never;
}

}  // namespace srd::rdm
