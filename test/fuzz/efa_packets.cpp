// Packets as an EFA device would hand them to a real queue pair. It needs a device, so it runs under efasim.
#include "device/efa/queue_pair.hpp"
#include "fuzz/input.hpp"
#include "support/node.hpp"

namespace srd::fuzz {
namespace {

void append(Packet& packet, Bytes bytes) { packet.insert(packet.end(), bytes.begin(), bytes.end()); }

// Well formed, and for one of the links if there are any.
Packet make_efa_packet(Input& input, test::Node& node, const Address& sender) {
    efa::EfaHeader header{.kind = static_cast<efa::EfaKind>(input.below(6)),
                          .status = input.any<std::uint16_t>(),
                          .from = efa::LinkId{1U + input.flag()},
                          .sender_qkey = sender.qkey};
    if (const std::size_t index = input.below(node.ends.size() + 1);
        index < node.ends.size() && !node.ends[index].failure)
        header.to = static_cast<const efa::EfaLink*>(node.ends[index].link)->id();
    Packet packet;
    append(packet, bytes_of(header));
    const Greeter greeter(node.context(), sender, "", efa::wire_version);
    if (header.kind == efa::EfaKind::datagram) {
        append(packet, bytes_of(greeter.greeting_for(node.address())));
        return packet;
    }
    if (header.kind == efa::EfaKind::notice) {
        append(packet, bytes_of(efa::EfaNotice{sender.gid, input.any<std::uint8_t>(),
                                               input.any<std::uint8_t>(), input.any<std::uint32_t>()}));
        return packet;
    }
    // A peer that has the job key can sign whatever it likes.
    const auto parameters =
        input.flag() ? input.any<efa::EfaParameters>() : efa::EfaParameters{8192, 0, 1000, MiB};
    const GreetingKind kind =
        header.kind == efa::EfaKind::hello ? GreetingKind::hello : GreetingKind::welcome;
    append(packet, bytes_of(greeter.sign(kind, node.address(), parameters,
                                         bytes_of(efa::EfaBinding{header, node.address()}))));
    return packet;
}

}  // namespace

void efa_packets(Input& input) {
    const efa::DeviceInfo& info = efa::list_devices().front();
    static const std::unique_ptr<Device> device = efa::open_device(info, Settings(), false);
    test::Node node;
    QueuePairContext context = node.context();
    context.datagrams = input.below(4) == 3;
    node.queue_pair = device->open_queue_pair(context, info.address);
    // Only this kind of cast reaches a private base.
    auto& events = (efa::WorkEvents&)static_cast<efa::EfaQueuePair&>(*node.queue_pair);

    // The source is always this device, so that no answer leaves it.
    Address sender = node.address();
    sender.qpn = 1000;
    Meddler meddler(input);
    for (int step = 0; step < 40 && !input.empty(); ++step) {
        const std::size_t choice = input.below(8);
        if (choice == 0) {
            node.connect(sender);
        } else if (choice == 1) {
            for (test::End& end : node.ends)
                if (end.peer.gid == sender.gid) end.send_up_to(end.sent + 1);
        } else if (choice == 3) {
            node.refuses = [refusing = input.flag()] { return refusing; };
            node.poll();
        } else if (choice == 2) {
            const auto handle = input.flag() ? std::optional(input.any<std::uint16_t>()) : std::nullopt;
            events.on_receive({.source_handle = handle,
                               .source_qpn = sender.qpn,
                               .immediate = Immediate{input.any<std::uint32_t>(), input.any<std::size_t>()},
                               .unsolicited = input.flag()});
        } else if (choice == 4 && !node.ends.empty() && !node.ends.back().failure) {
            const auto id =
                static_cast<std::uint32_t>(static_cast<const efa::EfaLink*>(node.ends.back().link)->id());
            Packet memory(efa::Label::headroom + input.any<std::uint8_t>());
            const Bytes packet = efa::Label(input.any<std::uint32_t>()).restore(memory).value_or(Bytes());
            events.on_receive(
                {.source_qpn = sender.qpn, .packet = packet, .link = efa::LinkId{id + input.flag()}});
        } else {
            Packet packet = make_efa_packet(input, node, sender);
            meddler.spoil(packet);
            events.on_receive({{}, sender.gid, sender.qpn, packet});
        }
        for (const test::End& end : node.ends)
            check(end.failure || end.link->abilities().packet_size >= guaranteed_packet_size,
                  "a peer cannot shrink packets below the guaranteed size");
    }
    node.poll();
}

}  // namespace srd::fuzz
