// Both kinds of address vector are a table: an fi_addr_t is an index.
#pragma once

#include "api/domain.hpp"
#include "rdm/address_log.hpp"

namespace srd::api {

class AddressVector final : public DomainObject<AddressVector, fid_av, FI_CLASS_AV> {
public:
    AddressVector(Domain& domain, fi_av_attr& attributes, void* context);

    // Endpoints read the table of one that has no name. Of a named one, each keeps a mirror of the log.
    rdm::AddressTable& table() { return mirror_ ? mirror_->table() : table_; }
    const rdm::AddressLog* log() const { return log_.get(); }

    // Gives how many were good. The last three arguments are those of fi_av_insert.
    int insert(std::span<const std::optional<Name>> addresses, fi_addr_t* results, std::uint64_t flags,
               void* context);
    void remove(std::span<const fi_addr_t> indices);
    Name look_up(fi_addr_t address);
    void set_user_id(fi_addr_t index, fi_addr_t id);

private:
    void open_log(fi_av_attr& attributes);
    // Only `changes` may call apply(), and at most `count` times.
    void change(std::size_t count, const std::function<void()>& changes);
    fi_addr_t apply(const rdm::AddressChange& change, DeviceResource handle = {});

    fi_av_type type_;
    bool user_ids_;
    bool read_only_;
    rdm::AddressTable table_;
    std::unique_ptr<rdm::AddressLog> log_;
    std::mutex mirror_mutex_;
    std::optional<rdm::AddressMirror> mirror_;
};

}  // namespace srd::api
