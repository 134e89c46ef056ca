// Tells scripts what the driver reports, which an old libefa would hide in part.
#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include <iostream>

#include "harness.hpp"

namespace {

template <class DriverReply>
DriverReply ask_driver(const srd::Descriptor& device, std::uint32_t command) {
    DriverReply reply{};
    std::uint64_t core[64]{};
    alignas(ib_uverbs_ioctl_hdr) std::byte bytes[sizeof(ib_uverbs_ioctl_hdr) + 4 * sizeof(ib_uverbs_attr)]{};
    auto* const header = reinterpret_cast<ib_uverbs_ioctl_hdr*>(bytes);
    header->length = sizeof bytes;
    header->method_id = UVERBS_METHOD_INVOKE_WRITE;
    const auto add = [&](std::uint16_t attribute, std::uint16_t length, std::uint64_t data) {
        ib_uverbs_attr& added = header->attrs[header->num_attrs++];
        added.attr_id = attribute;
        added.len = length;
        added.data = data;
    };
    add(UVERBS_ATTR_WRITE_CMD, 8, command);
    add(UVERBS_ATTR_CORE_IN, 8, 0);
    add(UVERBS_ATTR_CORE_OUT, sizeof core, reinterpret_cast<std::uintptr_t>(core));
    add(UVERBS_ATTR_UHW_OUT, sizeof reply, reinterpret_cast<std::uintptr_t>(&reply));
    REQUIRE(::ioctl(device.get(), RDMA_VERBS_IOCTL, header) == 0);
    return reply;
}

}  // namespace

TEST_CASE("print the first device's abilities", "[.abilities]") {
    using Reply = efasim::driver::DeviceReply;
    const srd::Descriptor device(::open("/dev/infiniband/uverbs0", O_RDWR));
    const auto context = ask_driver<efasim::driver::ContextReply>(device, IB_USER_VERBS_CMD_GET_CONTEXT);
    const auto reply =
        ask_driver<Reply>(device, IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE);
    std::cout << "abilities:";
    for (const auto& [bit, name] : {std::pair{Reply::read, "read"},
                                    {Reply::write, "write"},
                                    {Reply::ordered_blocks, "ordered"},
                                    {Reply::unsolicited_write, "unsolicited"},
                                    {Reply::counters, "counters"}}) {
        if (reply.capabilities & bit) std::cout << ' ' << name;
    }
    std::cout << "; batch " << context.batch_limit << '\n';
}
