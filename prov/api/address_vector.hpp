// Both kinds of address vector are a table: an fi_addr_t is an index.
#pragma once

#include "api/domain.hpp"
#include "rdm/address_table.hpp"

namespace srd::api {

class AddressVector final : public DomainObject<AddressVector, fid_av, FI_CLASS_AV> {
public:
    AddressVector(Domain& domain, fi_av_attr& attributes, void* context);

    rdm::AddressTable& table() { return table_; }

    // Gives how many were good. The last three arguments are those of fi_av_insert.
    int insert(std::span<const std::optional<Address>> addresses, fi_addr_t* results, std::uint64_t flags,
               void* context);
    void remove(std::span<const fi_addr_t> indices);
    Address look_up(fi_addr_t index);
    void set_user_id(fi_addr_t index, fi_addr_t id);

private:
    fi_av_type type_;
    bool user_ids_;
    rdm::AddressTable table_;
};

}  // namespace srd::api
