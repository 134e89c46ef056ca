// A connected endpoint's side of fi_cm(3). It has queue pairs of its own, and one peer, of index 0.
//
//   client  request   -> passive endpoint    FI_CONNREQ
//   client  rejected  <- passive endpoint    an error event
//   client  taken     <- passive endpoint    which may close from now on
//   client  accepted  <- server
//   client  ready     -> server              FI_CONNECTED
//   client  ready     <- server              FI_CONNECTED
//
// Servers count on hearing of one connection before their client can ask for the next, hence the last.
// The server knows the client's qkey from the request, and nobody else can reach either. The end of their
// link is FI_SHUTDOWN.
#pragma once

#include "api/passive_endpoint.hpp"

namespace srd::api {

class Connection final : public rdm::Overseer {
public:
    Connection(::fid& subject, const Domain& domain, const fi_info& info);
    ~Connection();

    const Site& site() const { return site_; }
    void attach(EndpointSetup& setup);

    // As with sockets, a server has the name that its client asked for.
    Name name() const { return request_ ? request_->listener_name() : setup_->core().name(); }
    Name peer() const;

    // The endpoint is enabled.
    void connect(const Name& listener, Bytes data);
    void accept(Bytes data);
    void shut_down();

private:
    enum class State { idle, asking, awaiting_server, accepting, confirming, connected, ended };

    void on_notice(const Name& from, rdm::wire::Notice notice, Bytes data) override;
    void on_lost(const rdm::Peer& peer, Status status) noexcept override;
    bool waits() const override { return state_ == State::awaiting_server; }
    void tick(Duration interval) noexcept override;

    void begin();
    void insert(const Name& peer);
    void establish();
    void turn_client_away() noexcept;
    void end(int error, Status status) noexcept;

    ::fid& subject_;
    Site site_;
    ConnectionRequest* offered_ = nullptr;  // until the endpoint has opened
    std::shared_ptr<ConnectionRequest> request_;
    EndpointSetup* setup_ = nullptr;

    // Under the worker's lock.
    State state_ = State::idle;
    bool taken_ = false;
    bool has_connected_ = false;
    Name peer_;
    Duration waited_{};
    Use<EventQueue> events_;
    EventQueue::Events first_event_;
    EventQueue::Events last_event_;
};

}  // namespace srd::api
