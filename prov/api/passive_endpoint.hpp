// The listening side of fi_cm(3). connection.hpp has the exchange.
#pragma once

#include <rdma/fi_endpoint.h>

#include "api/endpoint_setup.hpp"

namespace srd::api {

class Listener;

// The handle of an FI_CONNREQ event. It lasts until it is rejected or its endpoint closes. If its passive
// endpoint closes before either, it lasts as long as the fabric.
class ConnectionRequest final : public Object<ConnectionRequest, BareFid, FI_CLASS_CONNREQ>,
                                public std::enable_shared_from_this<ConnectionRequest> {
public:
    ConnectionRequest(std::weak_ptr<Listener> listener, const Name& client, const Name& listener_name,
                      const Address& listening_on);

    const Name& client() const { return client_; }
    // The name of the passive endpoint, and the network on which to answer.
    const Name& listener_name() const { return listener_name_; }
    const Site& site() const { return site_; }

    bool taken() const { return taken_; }
    bool rejected() const { return rejected_; }
    void take();
    void reject(Bytes data);
    // For the endpoint that took it, once that has connected or never will.
    void finish(bool connected) noexcept;

    void close() { refuse(FI_ENOSYS, "a connection request ends with fi_reject, or with its endpoint"); }

private:
    std::weak_ptr<Listener> listener_;
    Name client_;
    Name listener_name_;
    Site site_;
    std::atomic<bool> taken_ = false;
    std::atomic<bool> rejected_ = false;
};

// It has a domain of its own, whose thread takes requests whatever the program is doing.
class PassiveEndpoint final : public Object<PassiveEndpoint, fid_pep, FI_CLASS_PEP> {
public:
    PassiveEndpoint(Fabric& fabric, const fi_info& info, void* context);

    const Domain& domain() const { return *domain_; }
    Name name() const;
    void set_name(const Address& name);
    void listen();
    void reject(const ::fid* handle, Bytes data);
    // Frees its address for an active endpoint, and is of no more use.
    Address give_up_name();

    bool ours_to_close() const { return domain_->ours_to_close(); }
    void bind(::fid* other, std::uint64_t flags);
    void control(int command, void* argument);
    void close();

private:
    Listener& listener() const;

    InfoPointer info_;
    std::shared_ptr<Domain> domain_;
    Use<EventQueue> events_;
    std::shared_ptr<Listener> listener_;
};

}  // namespace srd::api
