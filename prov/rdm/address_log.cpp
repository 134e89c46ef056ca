#include "rdm/address_log.hpp"

#include "base/error.hpp"
#include "base/log.hpp"

namespace srd::rdm {

fi_addr_t AddressChange::apply_to(AddressTable& table, DeviceResource handle) const {
    if (kind == Kind::insert) return table.insert(name, std::move(handle));
    if (kind == Kind::set_id) table.at(index).source_id = id;
    if (kind == Kind::remove) table.remove(index);
    return index;
}

// Only the pages that are in use take memory.
struct AddressLog::Contents {
    struct Head {
        std::array<char, 512> key{};
        Attributes attributes;
        SharedMutex mutex;
        std::atomic<std::uint64_t> size = 0;
    };

    static UserSegment open(const std::string& key, const Attributes& attributes, bool read_only) {
        const auto fill = [&](void* contents) {
            Head& head = *new (contents) Head{.attributes = attributes};
            key.copy(head.key.data(), head.key.size() - 1);
        };
        const auto has_key = [&](const void* contents) {
            return key == static_cast<const Head*>(contents)->key.data();
        };
        const UserSegment::Kind kind{sizeof(Contents), fill, has_key};
        if (!read_only) return UserSegment::find_or_make(kind);
        std::optional<UserSegment> found = UserSegment::find(kind);
        if (!found) refuse(FI_EINVAL, "no process of this user has the address vector ", key, " open");
        return std::move(*found);
    }

    Head head;
    std::array<fi_addr_t, capacity> indices;
    std::array<AddressChange, capacity> changes;
};

AddressLog::AddressLog(std::string_view domain, std::string_view name, Attributes attributes,
                       std::uint32_t usual_type, bool read_only)
    : segment_([&] {
          if (name.size() > max_name_size)
              refuse(FI_EINVAL, "an address vector's name has at most ", max_name_size, " bytes");
          Attributes own = attributes;
          if (own.type == 0) own.type = usual_type;
          return Contents::open(concat(domain, '/', name), own, read_only);
      }()) {
    if (attributes.type == 0) attributes.type = this->attributes().type;
    if (attributes != this->attributes())
        refuse(FI_EINVAL, "the address vector ", name,
               " is open with another type, address format, rx_ctx_bits or FI_AV_USER_ID");
}

const AddressLog::Attributes& AddressLog::attributes() const {
    return segment_.as<Contents>().head.attributes;
}

fi_addr_t* AddressLog::indices() const { return segment_.as<Contents>().indices.data(); }

std::span<const AddressChange> AddressLog::changes() const {
    const Contents& contents = segment_.as<Contents>();
    return std::span(contents.changes).first(std::min<std::size_t>(contents.head.size, capacity));
}

std::unique_lock<SharedMutex> AddressLog::lock() const {
    return std::unique_lock(segment_.as<Contents>().head.mutex);
}

void AddressLog::require_room(std::size_t changes) const {
    if (changes > capacity - this->changes().size())
        refuse(FI_ENOSPC, "a named address vector takes ", capacity, " changes in all");
}

void AddressLog::append(const AddressChange& change, fi_addr_t index) {
    Contents& contents = segment_.as<Contents>();
    contents.changes[changes().size()] = change;
    contents.indices[index] = index;
    ++contents.head.size;
}

void AddressMirror::catch_up() {
    for (const AddressChange& change : log_.changes().subspan(applied_)) {
        DeviceResource handle;
        try {
            if (change.kind == AddressChange::Kind::insert) handle = device_.admit(change.name.first);
        } catch (const Error& error) {  // it must get its index all the same
            log::warn(change.name.first.place(), " will not reach our regions by RDMA: ", error.what());
        }
        change.apply_to(table_, std::move(handle));
        ++applied_;
    }
}

}  // namespace srd::rdm
