#include "api/passive_endpoint.hpp"

#include <rdma/fi_cm.h>

#include "api/auth_key.hpp"
#include "api/endpoint_options.hpp"
#include "api/names.hpp"

namespace srd::api {

using rdm::wire::Notice;

// A passive endpoint's protocol, which a request that is being answered may keep a moment longer.
class Listener final : public rdm::Overseer, public std::enable_shared_from_this<Listener> {
public:
    Listener(::fid& subject, std::shared_ptr<Domain> domain, const fi_info& info, const fi_info& for_requests)
        : subject_(subject),
          domain_(std::move(domain)),
          info_(for_requests),
          site_(Site::of(*domain_, info)),
          setup_(*domain_, *validated(info, domain_->api_version()),
                 job_key_of(*info.ep_attr, domain_->api_version(), domain_->job_key()), site_, this) {}

    Name name() { return setup_.core().name(); }
    void move_to(const Site& site) {
        setup_.move_to(site);
        site_ = site;
    }
    void set_backlog(std::size_t backlog) {
        const progress::WorkerLock worker(setup_.worker());
        backlog_ = backlog;
    }

    void listen(EventQueue& events) {
        if (setup_.started()) return;
        events_ = &events;
        setup_.enable(0, 0);
    }

    // Clients whose requests the program has not read learn from the end of their links that they are
    // refused.
    void stop() {
        const progress::WorkerLock worker(setup_.worker());
        if (!events_) return;
        for (const EventQueue::Event& unread : events_->forget(subject_))
            requests_.erase(unread.info->handle);
        events_ = nullptr;
        for (const auto& [handle, request] : requests_) {
            if (request->taken()) continue;
            domain_->fabric().keep(request);
            setup_.core().notify(request->client(), Notice::taken);
        }
    }

    std::shared_ptr<ConnectionRequest> find(const ::fid* handle) {
        const progress::WorkerLock worker(setup_.worker());
        const auto found = requests_.find(handle);
        if (found == requests_.end())
            refuse(FI_EINVAL, "the handle is no open request of this passive endpoint");
        return found->second;
    }
    void answer(const ConnectionRequest& request, Notice notice, Bytes data = {}) {
        const progress::WorkerLock worker(setup_.worker());
        setup_.core().notify(request.client(), notice, data);
        if (!request.taken()) --waiting_;
        if (notice == Notice::rejected) requests_.erase(&request.fid);
    }
    void forget(const ConnectionRequest& request) {
        const progress::WorkerLock worker(setup_.worker());
        requests_.erase(&request.fid);
    }

private:
    void on_notice(const Name& from, Notice notice, Bytes data) override {
        rdm::wire::require(notice == Notice::request, "a passive endpoint takes only requests");
        if (!events_ || waiting_ >= backlog_) return setup_.core().notify(from, Notice::rejected);
        auto request = std::make_shared<ConnectionRequest>(weak_from_this(), from, name(), site_.name);
        InfoPointer info(fi_dupinfo(&info_), fi_freeinfo);
        if (!info) throw std::bad_alloc();
        info->handle = &request->fid;
        domain_->address_format().store(name(), info->src_addr, info->src_addrlen);
        domain_->address_format().store(from, info->dest_addr, info->dest_addrlen);
        EventQueue::Events events;
        events.push_back({FI_CONNREQ, &subject_, std::move(info), {data.begin(), data.end()}});
        requests_.emplace(&request->fid, request);
        ++waiting_;
        events_->add(std::move(events));
    }
    // The program may hold its request already, and learns of the loss when it accepts.
    void on_lost(const rdm::Peer&, Status) noexcept override {}

    ::fid& subject_;
    std::shared_ptr<Domain> domain_;
    const fi_info& info_;  // until stop()
    Site site_;
    EventQueue* events_ = nullptr;
    std::unordered_map<const ::fid*, std::shared_ptr<ConnectionRequest>> requests_;
    std::size_t waiting_ = 0;  // of those, for an endpoint
    std::size_t backlog_ = 4096;
    EndpointSetup setup_;
};

ConnectionRequest::ConnectionRequest(std::weak_ptr<Listener> listener, const Name& client,
                                     const Name& listener_name, const Address& listening_on)
    : Object(nullptr),
      listener_(std::move(listener)),
      client_(client),
      listener_name_(listener_name),
      site_{{.transport = listening_on.transport, .gid = listening_on.gid}} {}

void ConnectionRequest::take() {
    if (taken_) refuse(FI_EINVAL, "another endpoint has been opened for this connection request");
    if (const auto listener = listener_.lock()) listener->answer(*this, Notice::taken);
    taken_ = true;
}

void ConnectionRequest::reject(Bytes data) {
    if (const auto listener = listener_.lock()) listener->answer(*this, Notice::rejected, data);
    rejected_ = true;
}

void ConnectionRequest::finish(bool connected) noexcept {
    try {
        if (!connected && !rejected_) reject({});
    } catch (const std::exception& error) {
        log::warn("a client will not hear that it is refused: ", error.what());
    }
    if (const auto listener = listener_.lock()) listener->forget(*this);
}

namespace {

int get_passive_option(fid*, int level, int name, void* buffer, std::size_t* size) {
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_CM_DATA_SIZE) refuse_option(level, name);
    give_option(limits::connection_data_size, buffer, size);
    return 0;
}

int set_passive_option(fid*, int level, int name, const void*, std::size_t) { refuse_option(level, name); }

int start_listening(fid_pep* object) {
    PassiveEndpoint::from(object).listen();
    return 0;
}

int reject_request(fid_pep* object, fid* handle, const void* data, std::size_t size) {
    PassiveEndpoint::from(object).reject(handle, connection_data(data, size));
    return 0;
}

constinit fi_ops_ep passive_ops{
    .size = sizeof(fi_ops_ep),
    .cancel = unsupported,
    .getopt = guarded<get_passive_option>,
    .setopt = guarded<set_passive_option>,
    .tx_ctx = unsupported,
    .rx_ctx = unsupported,
    .rx_size_left = unsupported,
    .tx_size_left = unsupported,
};

constinit fi_ops_cm listening_ops{
    .size = sizeof(fi_ops_cm),
    .setname = guarded<set_name<PassiveEndpoint>>,
    .getname = guarded<get_name<PassiveEndpoint>>,
    .getpeer = unsupported,
    .connect = unsupported,
    .listen = guarded<start_listening>,
    .accept = unsupported,
    .reject = guarded<reject_request>,
    .shutdown = unsupported,
    .join = unsupported,
};

}  // namespace

PassiveEndpoint::PassiveEndpoint(Fabric& fabric, const fi_info& info, void* context)
    : Object(context), info_(fi_dupinfo(&info), fi_freeinfo) {
    if (!info_) throw std::bad_alloc();
    if (required(info.ep_attr, "ep_attr").type != FI_EP_MSG)
        refuse(FI_EINVAL, "a passive endpoint is of the type FI_EP_MSG");
    domain_ = std::make_shared<Domain>(fabric, info, nullptr);
    fi_ep_attr own = *info.ep_attr;
    own.rx_ctx_cnt = 1;  // a shared context is for the endpoints that accept
    fi_info listening = info;
    listening.ep_attr = &own;
    listener_ = std::make_shared<Listener>(fid, domain_, listening, *info_);
    ops = &passive_ops;
    cm = &listening_ops;
}

Listener& PassiveEndpoint::listener() const {
    if (!listener_) refuse(FI_EOPBADSTATE, "an active endpoint has taken this one's address");
    return *listener_;
}

Name PassiveEndpoint::name() const { return listener().name(); }

void PassiveEndpoint::set_name(const Address& name) { listener().move_to(Site::named(*domain_, name)); }

void PassiveEndpoint::listen() {
    if (!events_) refuse(FI_ENOEQ, "bind an event queue before listening");
    listener().listen(*events_);
}

void PassiveEndpoint::reject(const ::fid* handle, Bytes data) { listener().find(handle)->reject(data); }

Address PassiveEndpoint::give_up_name() {
    if (!domain_->device().takes_names())
        refuse(FI_EADDRNOTAVAIL, "this device chooses each endpoint's address itself");
    const Address address = name().first;
    close();
    return address;
}

void PassiveEndpoint::bind(::fid* other, std::uint64_t flags) {
    allow_only(flags, 0);
    if (events_) refuse(FI_EINVAL, "the passive endpoint has an event queue already");
    events_ = Use(EventQueue::checked_from(other, "an event queue"));
}

void PassiveEndpoint::control(int command, void* argument) {
    if (command != FI_BACKLOG) return Object::control(command, argument);
    const int backlog = required(static_cast<int*>(argument), "arg");
    if (backlog < 1) refuse(FI_EINVAL, "a backlog is at least 1");
    listener().set_backlog(backlog);
}

void PassiveEndpoint::close() {
    if (listener_) listener_->stop();
    listener_ = nullptr;
}

}  // namespace srd::api
