#include "receive_queue.hpp"

#include "report.hpp"

namespace efasim {

ReceiveQueue::ReceiveQueue(int file, const QpShape& shape)
    : shape_(shape),
      ring_(file, shape.receive_descriptors * sizeof(ReceiveDescriptor)),
      doorbell_(ring_, shape.opening) {}

bool ReceiveQueue::has_receive() {
    const std::uint16_t waiting = doorbell_.waiting();
    return waiting > 0 && waiting <= shape_.receive_descriptors;
}

bool ReceiveQueue::is_overrun() {
    const std::uint16_t waiting = doorbell_.waiting();
    if (waiting <= shape_.receive_descriptors) return false;
    report(Misuse::overrun, "the receive doorbell of queue pair ", shape_.qpn, ": ", waiting,
           " descriptors overrun a queue of ", shape_.receive_descriptors);
    doorbell_.take(waiting);
    return true;
}

ReceiveQueue::Receive ReceiveQueue::take() {
    Receive receive;
    bool began = false;
    for (std::size_t count = 0; count < receive.buffers.size() && has_receive(); ++count) {
        ReceiveDescriptor descriptor;
        const std::size_t index = doorbell_.taken() % shape_.receive_descriptors;
        std::memcpy(&descriptor, ring_.entries() + index * sizeof descriptor, sizeof descriptor);
        doorbell_.take();
        if (count == 0) {
            receive.program_id = descriptor.request_id;
            began = descriptor.key_and_flags & ReceiveDescriptor::first;
        }
        receive.buffers[count] = {descriptor.length, descriptor.key_and_flags & local_key_mask,
                                  descriptor.address};
        if (descriptor.key_and_flags & ReceiveDescriptor::last) {
            receive.well_formed = began;
            break;
        }
    }
    return receive;
}

void ReceiveQueue::flush_entry() {
    shape_.receive_cq->stage({.request_id = take().program_id,
                              .status = static_cast<std::uint8_t>(Status::flushed),
                              .flags = CompletionEntry::of_receive,
                              .qpn = shape_.qpn});
}

Status ReceiveQueue::deliver(const Packet& packet, Bytes message) {
    const bool written = packet.operation == Opcode::write;
    const std::size_t length = packet.remote.length + (shape_.datagram ? datagram_prefix : 0);
    CompletionEntry completion{.flags = completion_flags(CompletionEntry::of_receive, packet.operation),
                               .qpn = shape_.qpn,
                               .length = static_cast<std::uint16_t>(length),
                               .address_handle = shape_.domain->reported_handle_for(packet.from),
                               .source_qpn = packet.source_qpn,
                               .immediate = packet.immediate};
    if (packet.flags & Packet::has_immediate) completion.flags |= CompletionEntry::has_immediate;
    if (written)
        completion.extra = {static_cast<std::uint8_t>(length >> 16), static_cast<std::uint8_t>(length >> 24)};
    else if (completion.address_handle == no_address_handle && shape_.receive_cq->with_source_gid())
        completion.extra = gid_of(packet.from);

    Status status = Status::ok;
    if (written && shape_.unsolicited) {
        completion.flags |= CompletionEntry::unsolicited;
    } else {
        const Receive receive = take();
        completion.request_id = receive.program_id;
        if (!written) status = scatter(receive, packet, message);
    }
    completion.status = static_cast<std::uint8_t>(status);
    shape_.receive_cq->stage(completion);
    if (status == Status::ok) return status;
    return status == Status::local_length ? Status::remote_length : Status::remote_abort;
}

// A datagram's prefix is left as it was.
Status ReceiveQueue::scatter(const Receive& receive, const Packet& packet, Bytes message) const {
    const auto say = [&](Misuse kind, const auto&... rule) {
        report(kind, "ibv_post_recv on queue pair ", shape_.qpn, ", for a send from ",
               name_of_peer(packet.from, packet.source_qpn), ": ", rule...);
    };
    if (!receive.well_formed) {
        say(Misuse::descriptor, "its descriptors are malformed");
        return Status::internal_error;
    }
    std::size_t skip = shape_.datagram ? datagram_prefix : 0;
    std::size_t room = 0;
    for (const Buffer& buffer : receive.buffers) room += buffer.length;
    if (skip + message.size() > room) {
        say(Misuse::length, room, " bytes cannot hold ", skip + message.size());
        return Status::local_length;
    }

    const EmulatedPd& domain = *shape_.domain;
    for (const Buffer& buffer : receive.buffers) {
        const std::size_t skipped = std::min<std::size_t>(skip, buffer.length);
        const std::size_t size = std::min(message.size(), buffer.length - skipped);
        skip -= skipped;
        if (size == 0) continue;
        const auto target = domain.locate(buffer, IBV_ACCESS_LOCAL_WRITE);
        if (!target || !dma(target->subspan(skipped), message.first(size))) {
            say(Misuse::local_buffer, domain.fault_in({&buffer, 1}, IBV_ACCESS_LOCAL_WRITE));
            return Status::local_access;
        }
        if (!domain.note_use({static_cast<std::uint32_t>(size), buffer.key, buffer.address + skipped}))
            say(Misuse::freed_buffer, buffer, " has been freed");
        message = message.subspan(size);
    }
    return Status::ok;
}

}  // namespace efasim
