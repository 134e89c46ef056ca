#include "api/address_vector.hpp"

#include "api/compat.hpp"
#include "base/log.hpp"
#include "base/parse.hpp"

namespace srd::api {
namespace {

using Addresses = std::vector<std::optional<Address>>;

int insert(fid_av* handle, const void* packed, std::size_t count, fi_addr_t* results, std::uint64_t flags,
           void* context) {
    AddressVector& vector = AddressVector::from(handle);
    const AddressFormat& format = vector.domain().address_format();

    const auto* next = count > 0 ? &required(static_cast<const std::byte*>(packed), "addr") : nullptr;
    // An address of the other IP family could not be reached, and has another size.
    const std::size_t size = format.encode(vector.domain().placement().address).size;
    Addresses addresses(count);
    for (std::optional<Address>& address : addresses)
        address = format.decode(std::exchange(next, next + size), size);
    return vector.insert(addresses, results, flags, context);
}

std::optional<Address> resolve(const AddressVector& vector, const std::string& node,
                               const std::string& service) {
    try {
        return address_at(resolve_host(node.c_str(), service.c_str(),
                                       family_of(vector.domain().placement().address.gid), false));
    } catch (const Error& error) {
        log::warn(error.what());
        return std::nullopt;
    }
}

// The name `steps` after this one: "node09" is followed by "node10", and "5000" by "5001".
std::string count_on(const std::string& name, std::size_t steps) {
    if (steps == 0) return name;
    const std::size_t digits_at = name.find_last_not_of("0123456789") + 1;
    const std::optional<std::uint64_t> number = parse::integer(name.substr(digits_at));
    if (!number) refuse(FI_EINVAL, name, " does not end in a number");
    const std::string digits = std::to_string(*number + steps);
    const std::size_t width = std::max(name.size() - digits_at, digits.size());
    return name.substr(0, digits_at) + std::string(width - digits.size(), '0') + digits;
}

int insert_symmetric(fid_av* handle, const char* node, std::size_t nodes, const char* service,
                     std::size_t services, fi_addr_t* results, std::uint64_t flags, void* context) {
    AddressVector& vector = AddressVector::from(handle);
    const std::string first_node = &required(node, "node"), first_service = &required(service, "service");
    Addresses addresses;
    for (std::size_t index = 0; index < nodes * services; ++index)
        addresses.push_back(resolve(vector, count_on(first_node, index / services),
                                    count_on(first_service, index % services)));
    return vector.insert(addresses, results, flags, context);
}

int insert_service(fid_av* handle, const char* node, const char* service, fi_addr_t* result,
                   std::uint64_t flags, void* context) {
    return insert_symmetric(handle, node, 1, service, 1, result, flags, context);
}

int remove(fid_av* handle, fi_addr_t* indices, std::size_t count, std::uint64_t flags) {
    allow_only(flags, 0);
    if (count > 0) AddressVector::from(handle).remove({&required(indices, "fi_addr"), count});
    return 0;
}

int lookup(fid_av* handle, fi_addr_t index, void* buffer, std::size_t* size) {
    AddressVector& vector = AddressVector::from(handle);
    vector.domain().address_format().copy_out(vector.look_up(index), buffer, required(size, "addrlen"));
    return 0;
}

const char* to_text(fid_av* handle, const void* packed, char* buffer, std::size_t* size) {
    const AddressFormat& format = AddressVector::from(handle).domain().address_format();
    const std::optional<Address> address = format.decode(packed);
    std::string text = "(malformed)";
    if (address) {
        const char* scheme = format.is_native()      ? "srd"
                             : is_ipv4(address->gid) ? "fi_sockaddr_in"
                                                     : "fi_sockaddr_in6";
        text = concat(scheme, "://", to_string(address->place()));
    }
    if (buffer) std::snprintf(buffer, required(size, "len"), "%s", text.c_str());
    required(size, "len") = text.size() + 1;
    return buffer;
}

int set_user_id(fid_av* handle, fi_addr_t index, fi_addr_t id, std::uint64_t flags) {
    allow_only(flags, 0);
    AddressVector::from(handle).set_user_id(index, id);
    return 0;
}

constinit compat::AvOps vector_ops{
    .size = sizeof(compat::AvOps),
    .insert = guarded<insert>,
    .insertsvc = guarded<insert_service>,
    .insertsym = guarded<insert_symmetric>,
    .remove = guarded<remove>,
    .lookup = guarded<lookup>,
    .straddr = guarded<to_text>,
    .av_set = unsupported,
    .insert_auth_key = unsupported,
    .lookup_auth_key = unsupported,
    .set_user_id = guarded<set_user_id>,
};

}  // namespace

AddressVector::AddressVector(Domain& domain, fi_av_attr& attributes, void* context)
    : DomainObject(domain, context),
      type_(attributes.type != FI_AV_UNSPEC ? attributes.type
            : domain.av_type() == FI_AV_MAP ? FI_AV_MAP
                                            : FI_AV_TABLE),
      user_ids_(attributes.flags & FI_AV_USER_ID),
      table_(user_ids_) {
    if (attributes.name || attributes.rx_ctx_bits != 0 || (attributes.flags & (FI_EVENT | FI_READ)))
        refuse(FI_ENOSYS, "an address vector cannot be named, asynchronous or for scalable endpoints");
    allow_only(attributes.flags, FI_SYMMETRIC | FI_AV_USER_ID);
    if (type_ > FI_AV_TABLE) refuse(FI_EINVAL, "there is no address vector type ", type_);
    attributes.type = type_;
    ops = reinterpret_cast<fi_ops_av*>(&vector_ops);
}

int AddressVector::insert(std::span<const std::optional<Address>> addresses, fi_addr_t* results,
                          std::uint64_t flags, void* context) {
    allow_only(flags, FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID);
    if (addresses.empty()) return 0;
    if (type_ == FI_AV_MAP || (flags & FI_AV_USER_ID)) required(results, "fi_addr");
    int* const errors =
        flags & FI_SYNC_ERR ? &required(static_cast<int*>(context), "the array for errors") : nullptr;

    // Address handles are made, and spare ones released, while the workers run.
    std::vector<DeviceResource> handles(addresses.size());
    std::vector<int> outcomes(addresses.size());
    const auto for_each_good = [&](auto step) {
        for (std::size_t position = 0; position < addresses.size(); ++position) {
            try {
                if (outcomes[position] == 0) step(addresses[position], position);
            } catch (const Error& refusal) {
                log::warn("address ", position, " was not inserted: ", refusal.what());
                outcomes[position] = refusal.code();
            } catch (const std::bad_alloc&) {
                outcomes[position] = FI_ENOMEM;
            }
        }
    };
    for_each_good([&](const std::optional<Address>& address, std::size_t position) {
        if (!address || !address->complete()) refuse(FI_EINVAL, "it is malformed or incomplete");
        handles[position] = domain().device().admit(*address);
    });
    domain().workers().pause(&table_, [&] {
        for_each_good([&](const std::optional<Address>& address, std::size_t position) {
            const fi_addr_t index = table_.insert(*address, handles[position]);
            if (flags & FI_AV_USER_ID) table_.at(index).source_id = results[position];
            if (results) results[position] = index;
        });
    });
    for (std::size_t position = 0; position < addresses.size(); ++position) {
        if (results && outcomes[position] != 0) results[position] = FI_ADDR_NOTAVAIL;
        if (errors) errors[position] = outcomes[position];
    }
    return static_cast<int>(std::ranges::count(outcomes, 0));
}

void AddressVector::remove(std::span<const fi_addr_t> indices) {
    std::vector<DeviceResource> handles;  // which are released once the workers run again
    domain().workers().pause(&table_, [&] {
        for (const fi_addr_t index : indices) handles.push_back(table_.at(index).handle);  // all or none
        for (const fi_addr_t index : indices) {
            if (table_.find(index)) table_.remove(index);
        }
    });
}

Address AddressVector::look_up(fi_addr_t index) {
    const auto lock = domain().workers().exclude_changes();
    return table_.at(index).address;
}

void AddressVector::set_user_id(fi_addr_t index, fi_addr_t id) {
    if (!user_ids_) refuse(FI_EINVAL, "the address vector was not opened with FI_AV_USER_ID");
    domain().workers().pause(&table_, [&] { table_.at(index).source_id = id; });
}

}  // namespace srd::api
