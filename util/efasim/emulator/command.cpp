#include "command.hpp"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

namespace efasim {
namespace {

void copy_or_refuse(MutableBytes to, Bytes from) {
    if (!dma(to, from)) srd::refuse(EFAULT, "a command points at memory that is not there");
}

template <class T>
T read_at(std::uint64_t address) {
    T value{};
    copy_or_refuse({reinterpret_cast<std::byte*>(&value), sizeof value}, memory_at(address, sizeof value));
    return value;
}

// A short input sits where the pointer to a longer one would be.
std::vector<std::byte> input_of(const ib_uverbs_attr& attribute) {
    std::vector<std::byte> input(attribute.len);
    const bool in_place = input.size() <= sizeof attribute.data;
    copy_or_refuse(input, in_place ? srd::bytes_of(attribute.data).first(input.size())
                                   : memory_at(attribute.data, input.size()));
    return input;
}

MutableBytes cleared_output_of(const ib_uverbs_attr& attribute) {
    const MutableBytes output = memory_at(attribute.data, attribute.len);
    copy_or_refuse(output, std::vector<std::byte>(output.size()));
    return output;
}

}  // namespace

Command::Command(std::uint64_t ioctl_argument) {
    const auto header = read_at<ib_uverbs_ioctl_hdr>(ioctl_argument);
    if (header.length != sizeof header + header.num_attrs * sizeof(ib_uverbs_attr))
        srd::refuse(EINVAL, "an ioctl's length disagrees with its count of attributes");
    if (const std::uint32_t number = method::number(header.object_id, header.method_id);
        std::ranges::count(method::served, number) > 0) {
        number_ = number;
        for (std::size_t offset = sizeof header; offset < header.length; offset += sizeof(ib_uverbs_attr))
            attribute_addresses_[read_at<ib_uverbs_attr>(ioctl_argument + offset).attr_id] =
                ioctl_argument + offset;
        return;
    }
    if (header.object_id != UVERBS_OBJECT_DEVICE || header.method_id != UVERBS_METHOD_INVOKE_WRITE)
        srd::refuse(EPROTONOSUPPORT, "only INVOKE_WRITE is served");

    for (std::size_t offset = sizeof header; offset < header.length; offset += sizeof(ib_uverbs_attr)) {
        const auto attribute = read_at<ib_uverbs_attr>(ioctl_argument + offset);
        switch (attribute.attr_id) {
        case UVERBS_ATTR_WRITE_CMD: number_ = static_cast<std::uint32_t>(attribute.data); break;
        case UVERBS_ATTR_CORE_IN: core_input_ = input_of(attribute); break;
        case UVERBS_ATTR_UHW_IN: driver_input_ = input_of(attribute); break;
        case UVERBS_ATTR_CORE_OUT: core_output_ = cleared_output_of(attribute); break;
        case UVERBS_ATTR_UHW_OUT: driver_output_ = cleared_output_of(attribute); break;
        default:
            if (attribute.flags & UVERBS_ATTR_F_MANDATORY)
                srd::refuse(EPROTONOSUPPORT, "there is no attribute ", attribute.attr_id);
        }
    }
}

std::uint64_t Command::place_of(std::uint16_t attribute) const {
    const auto found = attribute_addresses_.find(attribute);
    if (found == attribute_addresses_.end()) srd::refuse(EINVAL, "attribute ", attribute, " is missing");
    return found->second;
}

std::uint64_t Command::value(std::uint16_t attribute) const {
    return read_at<ib_uverbs_attr>(place_of(attribute)).data;
}

void Command::give_handle(std::uint16_t attribute, std::uint64_t handle) const {
    write(memory_at(place_of(attribute) + offsetof(ib_uverbs_attr, data), sizeof handle), &handle,
          sizeof handle);
}

std::vector<std::byte> Command::input_bytes(std::uint16_t attribute) const {
    return input_of(read_at<ib_uverbs_attr>(place_of(attribute)));
}

MutableBytes Command::output_bytes(std::uint16_t attribute) const {
    return cleared_output_of(read_at<ib_uverbs_attr>(place_of(attribute)));
}

void Command::expect_reply(std::size_t size) const {
    if (core_output_.size() < size) srd::refuse(ENOSPC, "there is no room for the reply");
}

void Command::write(MutableBytes output, const void* part, std::size_t size) {
    copy_or_refuse(output, {static_cast<const std::byte*>(part), std::min(size, output.size())});
}

}  // namespace efasim
