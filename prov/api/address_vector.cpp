#include "api/address_vector.hpp"

#include "api/compat.hpp"
#include "base/log.hpp"
#include "base/parse.hpp"

namespace srd::api {
namespace {

using Names = std::vector<std::optional<Name>>;
using ChangeKind = rdm::AddressChange::Kind;

int insert(fid_av* handle, const void* packed, std::size_t count, fi_addr_t* results, std::uint64_t flags,
           void* context) {
    AddressVector& vector = AddressVector::from(handle);
    const AddressFormat& format = vector.domain().address_format();
    const Address& own = vector.domain().placement().address;
    const std::size_t own_size = format.encode(own).size;

    const auto* next = count > 0 ? &required(static_cast<const std::byte*>(packed), "addr") : nullptr;
    Names names(count);
    for (std::optional<Name>& name : names) {
        const std::size_t size = format.size_at(next).value_or(own_size);
        name = format.decode(std::exchange(next, next + size), size);
        // One of the other IP family could not be reached.
        if (name && !format.is_native() && family_of(name->first.gid) != family_of(own.gid)) name.reset();
    }
    return vector.insert(names, results, flags, context);
}

std::optional<Address> resolve(const AddressVector& vector, const char* node, const char* service,
                               bool numeric_only = false) try {
    return resolve_address(node, service, family_of(vector.domain().placement().address.gid), numeric_only);
} catch (const Error& error) {
    if (!numeric_only) log::warn(error.what());
    return std::nullopt;
}

Gid count_on(Gid gid, std::size_t steps) {
    for (auto byte = gid.rbegin(); byte != gid.rend(); ++byte, steps >>= 8)
        *byte = static_cast<std::uint8_t>(steps += *byte);
    return gid;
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
    const std::optional<Address> numeric = resolve(vector, node, "0", true);
    Names names;
    for (std::size_t index = 0; index < nodes * services; ++index) {
        const std::string host = numeric ? to_string(count_on(numeric->gid, index / services))
                                         : count_on(first_node, index / services);
        names.emplace_back(resolve(vector, host.c_str(), count_on(first_service, index % services).c_str()));
    }
    return vector.insert(names, results, flags, context);
}

int insert_service(fid_av* handle, const char* node, const char* service, fi_addr_t* result,
                   std::uint64_t flags, void* context) {
    AddressVector& vector = AddressVector::from(handle);
    if (!std::strstr(&required(node, "node"), "://")) required(service, "service");
    return vector.insert(Names{resolve(vector, node, service)}, result, flags, context);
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
    std::string text = "(malformed)";
    if (const std::optional<Name> name = format.decode(packed)) {
        const char* scheme = format.is_native()         ? "srd"
                             : is_ipv4(name->first.gid) ? "fi_sockaddr_in"
                                                        : "fi_sockaddr_in6";
        text = concat(scheme, "://", to_string(name->first.place()));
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
      read_only_(attributes.flags & FI_READ),
      table_(user_ids_, attributes.rx_ctx_bits) {
    if (attributes.flags & FI_EVENT) refuse(FI_ENOSYS, "an address vector cannot be asynchronous");
    allow_only(attributes.flags, FI_SYMMETRIC | FI_AV_USER_ID | FI_READ);
    if (type_ > FI_AV_TABLE) refuse(FI_EINVAL, "there is no address vector type ", type_);
    if (attributes.rx_ctx_bits < 0 || attributes.rx_ctx_bits > 32)
        refuse(FI_EINVAL, "rx_ctx_bits must be from 0 to 32");
    if (read_only_ && !attributes.name)
        refuse(FI_EINVAL, "only a named address vector can be opened with FI_READ");
    if (attributes.name) open_log(attributes);
    attributes.type = type_;
    ops = reinterpret_cast<fi_ops_av*>(&vector_ops);
}

void AddressVector::open_log(fi_av_attr& attributes) {
    const rdm::AddressLog::Attributes shared{attributes.type, domain().address_format().number(),
                                             static_cast<std::uint32_t>(attributes.rx_ctx_bits), user_ids_};
    log_ = std::make_unique<rdm::AddressLog>(domain().placement().name, attributes.name, shared, type_,
                                             read_only_);
    mirror_.emplace(*log_, domain().device());
    type_ = static_cast<fi_av_type>(log_->attributes().type);
    // Programs read there what another process has inserted.
    if (!attributes.map_addr) attributes.map_addr = log_->indices();
}

void AddressVector::change(std::size_t count, const std::function<void()>& changes) {
    if (!mirror_) return domain().workers().pause(&table_, changes);
    if (read_only_) refuse(FI_EACCES, "the address vector was opened with FI_READ");
    const std::lock_guard own_lock(mirror_mutex_);
    const auto shared_lock = log_->lock();
    log_->require_room(count);
    mirror_->catch_up();
    changes();
}

fi_addr_t AddressVector::apply(const rdm::AddressChange& change, DeviceResource handle) {
    const fi_addr_t index = change.apply_to(table(), std::move(handle));
    if (!mirror_) return index;
    log_->append(change, index);
    mirror_->skip();
    return index;
}

int AddressVector::insert(std::span<const std::optional<Name>> addresses, fi_addr_t* results,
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
    for_each_good([&](const std::optional<Name>& name, std::size_t position) {
        if (!name || !name->complete()) refuse(FI_EINVAL, "it is malformed or incomplete");
        handles[position] = domain().device().admit(name->first);
    });
    change(addresses.size() * (flags & FI_AV_USER_ID ? 2 : 1), [&] {
        for_each_good([&](const std::optional<Name>& name, std::size_t position) {
            const fi_addr_t index = apply({.kind = ChangeKind::insert, .name = *name}, handles[position]);
            if (flags & FI_AV_USER_ID) apply({ChangeKind::set_id, index, results[position]});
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
    change(indices.size(), [&] {
        for (const fi_addr_t index : indices) handles.push_back(table().at(index).handle);  // all or none
        for (const fi_addr_t index : indices) {
            if (table().find(index)) apply({ChangeKind::remove, index});
        }
    });
}

Name AddressVector::look_up(fi_addr_t address) {
    const auto lock = mirror_ ? std::unique_lock(mirror_mutex_) : domain().workers().exclude_changes();
    if (mirror_) mirror_->catch_up();
    const fi_addr_t index = table().split(address).index;
    table().at(index);
    return table().name_at(index);
}

void AddressVector::set_user_id(fi_addr_t index, fi_addr_t id) {
    if (!user_ids_) refuse(FI_EINVAL, "the address vector was not opened with FI_AV_USER_ID");
    change(1, [&] { apply({ChangeKind::set_id, index, id}); });
}

}  // namespace srd::api
