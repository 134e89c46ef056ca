#include "api/connection.hpp"

namespace srd::api {

using rdm::wire::Notice;

Connection::Connection(::fid& subject, const Domain& domain, const fi_info& info)
    : subject_(subject), offered_(ConnectionRequest::try_from(info.handle)) {
    if (offered_)
        site_ = offered_->site();
    else if (info.handle)
        site_ = {PassiveEndpoint::checked_from(info.handle, "a connection request or a passive endpoint")
                     .give_up_name()};
    else
        site_ = {Site::of(domain, info).name};
}

Connection::~Connection() {
    if (request_) request_->finish(has_connected_);
    if (events_) events_->forget(subject_);
}

void Connection::attach(EndpointSetup& setup) {
    setup_ = &setup;
    if (!offered_) return;
    std::shared_ptr<ConnectionRequest> request = std::exchange(offered_, nullptr)->shared_from_this();
    request->take();
    request_ = std::move(request);
}

Name Connection::peer() const {
    const progress::WorkerLock worker(setup_->worker());
    if (state_ == State::idle) refuse(FI_ENOTCONN, "the endpoint has no peer yet");
    return peer_;
}

void Connection::begin() {
    if (state_ != State::idle) refuse(FI_EOPBADSTATE, "an endpoint connects or accepts only once");
    if (!setup_->event_queue()) refuse(FI_ENOEQ, "bind an event queue before connecting or accepting");
    events_ = Use(*setup_->event_queue());
    first_event_.resize(1);
    last_event_.resize(1);
}

void Connection::insert(const Name& peer) {
    if (!setup_->own_addresses().find(0))
        setup_->own_addresses().insert(peer, setup_->domain().device().admit(peer.first));
}

void Connection::connect(const Name& listener, Bytes data) {
    if (request_) refuse(FI_EOPBADSTATE, "the endpoint was opened to accept a request");
    if (!listener.complete()) refuse(FI_EINVAL, "the address to connect to needs a host and a port");
    const progress::WorkerLock worker(setup_->worker());
    begin();
    setup_->core().notify(listener, Notice::request, data);
    peer_ = listener;
    state_ = State::asking;
}

void Connection::accept(Bytes data) {
    if (!request_)
        refuse(FI_EOPBADSTATE, "the endpoint was not opened with the fi_info of a connection request");
    if (request_->rejected()) refuse(FI_EOPBADSTATE, "the connection request has been rejected");
    const progress::WorkerLock worker(setup_->worker());
    begin();
    peer_ = request_->client();
    insert(peer_);
    setup_->core().notify(peer_, Notice::accepted, data);
    state_ = State::accepting;
}

void Connection::shut_down() {
    {
        const progress::WorkerLock worker(setup_->worker());
        if (state_ == State::idle) refuse(FI_ENOTCONN, "the endpoint is not connected");
        if (state_ != State::ended) end(state_ == State::connected ? 0 : FI_ECONNABORTED, Status::flushed);
    }
    setup_->domain().workers().stop(std::array{&setup_->core()});
}

void Connection::on_notice(const Name& from, Notice notice, Bytes data) {
    const bool asking = state_ == State::asking || state_ == State::awaiting_server;
    if (notice == Notice::request) {
        setup_->core().notify(from, Notice::rejected);
    } else if (asking && notice == Notice::taken) {
        taken_ = true;
    } else if (asking && notice == Notice::rejected) {
        last_event_.front().data.assign(data.begin(), data.end());
        end(FI_ECONNREFUSED, Status::ok);
        setup_->core().hang_up(peer_.first);
    } else if (asking && notice == Notice::accepted) {
        try {
            insert(from);
        } catch (const Error& error) {
            log::warn(error.what());
            end(error.code(), Status::invalid_ah);
            return setup_->core().hang_up(from.first);
        }
        state_ = State::confirming;
        first_event_.front().data.assign(data.begin(), data.end());
        setup_->core().notify(from, Notice::ready);
        setup_->core().hang_up(peer_.first);
    } else if (state_ == State::accepting && notice == Notice::ready) {
        establish();
        setup_->core().notify(from, Notice::ready);
    } else if (state_ == State::confirming && notice == Notice::ready) {
        establish();
    } else if (state_ == State::ended && notice == Notice::accepted) {
        setup_->core().hang_up(from.first);
    }
}

void Connection::establish() {
    first_event_.front().kind = FI_CONNECTED;
    first_event_.front().subject = &subject_;
    state_ = State::connected;
    has_connected_ = true;
    setup_->core().set_connected();
    ++setup_->core().stats().connections;
    events_->add(std::move(first_event_));
}

void Connection::on_lost(const rdm::Peer& peer, Status status) noexcept {
    const bool refused = status == Status::no_destination || status == Status::feature_mismatch ||
                         status == Status::remote_abort;
    if (state_ == State::asking && peer.address.same_endpoint(peer_.first) && taken_)
        state_ = State::awaiting_server;
    else if (state_ == State::asking && peer.address.same_endpoint(peer_.first))
        end(refused ? FI_ECONNREFUSED : describe(status).error, status);
    else if ((state_ == State::accepting || state_ == State::confirming) && peer.inserted())
        end(refused ? FI_ECONNABORTED : describe(status).error, status);
    else if (state_ == State::connected && peer.inserted())
        end(0, status);
}

void Connection::tick(Duration interval) noexcept {
    const Duration timeout = setup_->domain().settings().timeout;
    if (waits() && timeout > 0s && (waited_ += interval) > timeout) end(FI_ETIMEDOUT, Status::unresponsive);
}

// Our own link may not reach it, and it would wait for as long as the listener lives.
void Connection::turn_client_away() noexcept try {
    setup_->worker().current().deferred().add([request = request_] { request->finish(false); });
} catch (const std::bad_alloc&) {  // it then hears when we close
}

void Connection::end(int error, Status status) noexcept {
    if (state_ == State::accepting) turn_client_away();
    state_ = State::ended;
    setup_->core().set_disconnected();
    EventQueue::Event& event = last_event_.front();
    event.kind = FI_SHUTDOWN;
    event.subject = &subject_;
    event.error = error;
    event.status = status;
    events_->add(std::move(last_event_));
}

}  // namespace srd::api
