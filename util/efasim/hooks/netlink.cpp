// RDMA netlink, through which libibverbs and the rdma command list devices. The program gets a socket of the
// netlink family that is left to user space, and what it sends to the kernel there is answered at once.
#include <linux/netlink.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>

#include "hook.hpp"
#include "host/ledger.hpp"

namespace efasim {
namespace {

// A hint, which spares other sockets a system call.
std::atomic<bool>& may_be_rdma(int socket) {
    static constinit std::array<std::atomic<bool>, 1 << 16> hints{};
    return hints[static_cast<unsigned>(socket) % hints.size()];
}

// Attributes, as they follow a message's header.
class NetlinkFields {
public:
    NetlinkFields() = default;
    explicit NetlinkFields(std::string_view bytes) : bytes_(bytes) {}

    const std::string& bytes() const { return bytes_; }

    template <std::unsigned_integral Number>
    NetlinkFields& number(std::uint16_t type, std::type_identity_t<Number> value) {
        return add(type, {reinterpret_cast<const char*>(&value), sizeof value});
    }
    NetlinkFields& text(std::uint16_t type, const std::string& value) { return add(type, value + '\0'); }

    std::optional<std::uint32_t> find_number(std::uint16_t type) const {
        struct {
            nlattr head;
            std::uint32_t value;
        } field{};
        for (std::size_t at = 0; at + sizeof field <= bytes_.size(); at += NLA_ALIGN(field.head.nla_len)) {
            std::memcpy(&field, &bytes_[at], sizeof field);
            if (field.head.nla_len < sizeof field.head) break;
            if (field.head.nla_type == type) return field.value;
        }
        return std::nullopt;
    }

private:
    NetlinkFields& add(std::uint16_t type, std::string_view value) {
        const nlattr head{static_cast<std::uint16_t>(sizeof head + value.size()), type};
        bytes_.append(reinterpret_cast<const char*>(&head), sizeof head).append(value);
        bytes_.resize(NLA_ALIGN(bytes_.size()));
        return *this;
    }

    std::string bytes_;
};

NetlinkFields device_fields(unsigned command, unsigned device) {
    constexpr std::uint8_t unspecified_node = 7, port_down = 1, port_active = 4, polling = 2, link_up = 5;
    const Config& config = Config::current();
    NetlinkFields fields;
    if (command == RDMA_NLDEV_CMD_GET_CHARDEV) {
        return fields.text(RDMA_NLDEV_ATTR_CHARDEV_NAME, srd::concat("uverbs", device))
            .number<std::uint64_t>(RDMA_NLDEV_ATTR_CHARDEV,
                                   makedev(uverbs_major, first_uverbs_minor + device))
            .number<std::uint64_t>(RDMA_NLDEV_ATTR_CHARDEV_ABI, 1)
            .number<std::uint32_t>(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, RDMA_DRIVER_EFA);
    }
    fields.number<std::uint32_t>(RDMA_NLDEV_ATTR_DEV_INDEX, device)
        .text(RDMA_NLDEV_ATTR_DEV_NAME, config.profile().name_of(device))
        .number<std::uint32_t>(RDMA_NLDEV_ATTR_PORT_INDEX, 1);
    if (command == RDMA_NLDEV_CMD_PORT_GET) {
        const bool down = Ledger::current()->state_of(config.host, device).is_down(srd::Clock::now());
        return fields.number<std::uint8_t>(RDMA_NLDEV_ATTR_PORT_STATE, down ? port_down : port_active)
            .number<std::uint8_t>(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, down ? polling : link_up);
    }
    return fields.number<std::uint64_t>(RDMA_NLDEV_ATTR_CAP_FLAGS, 0)
        .number<std::uint64_t>(RDMA_NLDEV_ATTR_NODE_GUID, config.guid(device))
        .number<std::uint64_t>(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, 0)
        .number<std::uint8_t>(RDMA_NLDEV_ATTR_DEV_NODE_TYPE, unspecified_node);
}

NetlinkFields system_fields() {
    NetlinkFields fields;
    fields.number<std::uint8_t>(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, 1);
    if (Config::current().has(Feature::copy_on_fork))
        fields.number<std::uint8_t>(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, 1);
    return fields;
}

class NetlinkRequest {
public:
    NetlinkRequest(int socket, std::string_view message) : socket_(socket) {
        if (message.size() < sizeof header_) srd::refuse(EINVAL, "a netlink message is cut short");
        std::memcpy(&header_, message.data(), sizeof header_);
        device_ = NetlinkFields(message.substr(sizeof header_)).find_number(RDMA_NLDEV_ATTR_DEV_INDEX);
        // This does nothing if the program has bound it.
        [[maybe_unused]] const int bound = ::bind(socket, address(), sizeof sender_);
        socklen_t size = sizeof sender_;
        srd::checked(::getsockname(socket, address(), &size), "getsockname");
    }

    void answer() {
        const int error = send_records();
        if (error == 0 && is_dump()) {
            reply(NLMSG_DONE, std::string(sizeof error, '\0'));
        } else if (error != 0 || (header_.nlmsg_flags & NLM_F_ACK)) {
            const nlmsgerr verdict{-error, header_};
            reply(NLMSG_ERROR, {reinterpret_cast<const char*>(&verdict), sizeof verdict});
        }
    }

private:
    bool is_dump() const { return (header_.nlmsg_flags & NLM_F_DUMP) == NLM_F_DUMP; }
    sockaddr* address() { return reinterpret_cast<sockaddr*>(&sender_); }

    // Gives an errno.
    int send_records() {
        if (RDMA_NL_GET_CLIENT(header_.nlmsg_type) != RDMA_NL_NLDEV) return EOPNOTSUPP;
        const unsigned command = RDMA_NL_GET_OP(header_.nlmsg_type);
        if (command == RDMA_NLDEV_CMD_SYS_GET) {
            reply(header_.nlmsg_type, system_fields().bytes());
            return 0;
        }
        if (command != RDMA_NLDEV_CMD_GET && command != RDMA_NLDEV_CMD_PORT_GET &&
            command != RDMA_NLDEV_CMD_GET_CHARDEV)
            return EOPNOTSUPP;
        const Config& config = Config::current();
        int error = is_dump() ? 0 : EINVAL;
        for (unsigned device = 0; device < config.devices; ++device) {
            const bool wanted = device_ ? device_ == device : is_dump();
            if (!wanted || Ledger::current()->state_of(config.host, device).removed) continue;
            reply(header_.nlmsg_type, device_fields(command, device).bytes());
            error = 0;
        }
        return error;
    }

    void reply(std::uint16_t type, std::string_view body) {
        const nlmsghdr head{
            .nlmsg_len = static_cast<std::uint32_t>(sizeof head + body.size()),
            .nlmsg_type = type,
            .nlmsg_flags = static_cast<std::uint16_t>(is_dump() && type != NLMSG_ERROR ? NLM_F_MULTI : 0),
            .nlmsg_seq = header_.nlmsg_seq,
            .nlmsg_pid = sender_.nl_pid};
        const std::string message =
            std::string(reinterpret_cast<const char*>(&head), sizeof head).append(body);
        srd::checked(
            NEXT(sendto)(socket_, message.data(), message.size(), MSG_DONTWAIT, address(), sizeof sender_),
            "a netlink reply");
    }

    int socket_;
    sockaddr_nl sender_{.nl_family = AF_NETLINK};
    nlmsghdr header_{};
    std::optional<std::uint32_t> device_;
};

bool is_rdma_socket(int socket) {
    if (!may_be_rdma(socket).load(std::memory_order_relaxed)) return false;
    const auto option = [&](int name) {
        int value = -1;
        socklen_t size = sizeof value;
        ::getsockopt(socket, SOL_SOCKET, name, &value, &size);
        return value;
    };
    return may_be_rdma(socket) = option(SO_DOMAIN) == AF_NETLINK && option(SO_PROTOCOL) == NETLINK_USERSOCK;
}

int ask_rdma_core(int socket, std::span<const iovec> parts) {
    return at_boundary([&] {
        std::string message;
        for (const iovec& part : parts) message.append(static_cast<const char*>(part.iov_base), part.iov_len);
        NetlinkRequest(socket, message).answer();
        return static_cast<int>(message.size());
    });
}

}  // namespace
}  // namespace efasim

HOOK int socket(int domain, int type, int protocol) noexcept {
    if (domain != AF_NETLINK || protocol != NETLINK_RDMA) return NEXT(socket)(domain, type, protocol);
    const int opened = NEXT(socket)(domain, type, NETLINK_USERSOCK);
    efasim::may_be_rdma(opened) = opened >= 0;
    return opened;
}

HOOK ssize_t send(int socket, const void* data, size_t size, int flags) {
    if (!efasim::is_rdma_socket(socket)) return NEXT(send)(socket, data, size, flags);
    return sendto(socket, data, size, flags, nullptr, 0);
}

HOOK ssize_t sendto(int socket, const void* data, size_t size, int flags, const sockaddr* to,
                    socklen_t to_size) {
    if (!efasim::is_rdma_socket(socket)) return NEXT(sendto)(socket, data, size, flags, to, to_size);
    const iovec whole{const_cast<void*>(data), size};
    return efasim::ask_rdma_core(socket, {&whole, 1});
}

HOOK ssize_t sendmsg(int socket, const msghdr* message, int flags) {
    if (!message || !efasim::is_rdma_socket(socket)) return NEXT(sendmsg)(socket, message, flags);
    return efasim::ask_rdma_core(socket, {message->msg_iov, message->msg_iovlen});
}
