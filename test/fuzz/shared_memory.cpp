// A peer on this host that writes anything into a ring, or greets with anything.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "device/shm/queue_pair.hpp"
#include "fuzz/input.hpp"
#include "support/node.hpp"

namespace srd::fuzz {
namespace {

bool lies_within(Bytes part, Bytes whole) {
    return part.data() >= whole.data() && fits_within(part.data() - whole.data(), part.size(), whole.size());
}

// A record's first word, stamped so that a reader on that lap takes it.
void forge_record(Input& input, std::byte* ring, std::uint64_t position) {
    const std::uint32_t to_the_end = ring_capacity - position % ring_capacity - record::header_size;
    const auto size = input.one_of({input.any<std::uint32_t>(), std::uint32_t{input.any<std::uint16_t>()},
                                    to_the_end + input.any<std::int8_t>(), record::skip_to_start});
    const std::uint32_t skew = input.flag() ? std::uint32_t{input.any<std::uint8_t>()} << 24 : 0;
    record::word_at(ring, position) = record::Word{record::stamp(position)} << 32 | size | skew;
}

int open_descriptors() {
    int count = 0;
    for (int fd = 0; fd < 64; ++fd) count += ::fcntl(fd, F_GETFD) >= 0;
    return count;
}

class GreetingRun {
public:
    explicit GreetingRun(Input& input) : input_(input) {
        victim_.queue_pair = std::make_unique<shm::ShmQueuePair>(victim_.context(), private_address(2));
        bystander_.queue_pair = std::make_unique<shm::ShmQueuePair>(bystander_.context(), private_address(4));
    }

    void run() {
        test::End& honest = bystander_.connect(victim_.address());
        exchange();
        check(honest.send_up_to(2), "an honest link comes up");
        for (int step = 0; step < 24 && !input_.empty(); ++step) take_step();
        honest.send_up_to(4);
        exchange();
        check(!honest.failure && victim_.ends.front().got_exactly(4), "another peer's link is undisturbed");
    }

private:
    void exchange() {
        for (int round = 0; round < 3; ++round) {
            victim_.poll();
            bystander_.poll();
        }
    }

    void take_step() {
        switch (input_.below(9)) {
        case 0: socket_ = shm::connect_to(victim_.address().place()).socket; return greet(shm::connector);
        case 1: return be_called();
        case 2: return greet(side_);
        case 3: return scribble();
        case 4: return write_packet();
        case 5: return victim_sends();
        case 6: socket_ = {}; return;
        case 7: return grant();
        default: victim_.queue_pair->arm(); victim_.poll();
        }
    }

    void be_called() {
        if (!listener_) listener_ = shm::listen_at(own_.place());
        victim_.connect(own_);
        socket_ = shm::accept_from(listener_);
        const auto hello = shm::receive_greeting(socket_);
        check(hello && hello->descriptors.size() >= 2, "a hello brings its memory");
        use_segment(hello->descriptors[1], shm::acceptor);
    }

    void use_segment(const Descriptor& memory, shm::LinkEnd side) {
        side_ = side;
        mapping_ = map_shared_memory(memory, sizeof(shm::SharedSegment));
        segment_ = mapping_.as<shm::SharedSegment>();
        writer_ = {segment_->rings[side], segment_->controls[side]};
        segment_->signals[side].flags = shm::Signals::confirmed;
    }

    // Usually the memory that is due.
    Descriptor choose_file(Descriptor due, std::size_t size) {
        switch (input_.below(12)) {
        case 8: return create_shared_memory(size + input_.any<std::int8_t>());
        case 9: return shm::open_pidfd(::getpid());
        case 10: return Descriptor(::open("/dev/null", O_RDONLY | O_CLOEXEC));
        case 11: {
            Descriptor unsealed(::memfd_create("unsealed", MFD_CLOEXEC));
            checked(::ftruncate(unsealed.get(), static_cast<off_t>(size)), "ftruncate");
            return unsealed;
        }
        default: return due;
        }
    }

    void greet(shm::LinkEnd side) {
        std::vector<Descriptor> files;
        files.push_back(choose_file(create_shared_memory(sizeof(shm::Bell)), sizeof(shm::Bell)));
        if (side == shm::connector) {
            Descriptor segment = create_shared_memory(sizeof(shm::SharedSegment));
            use_segment(segment, side);
            files.push_back(choose_file(std::move(segment), sizeof(shm::SharedSegment)));
        }
        while (files.size() < 5) files.push_back(choose_file(shm::open_pidfd(::getpid()), KiB));
        std::vector<int> numbers(input_.flag() ? input_.below(6) : 2);
        for (std::size_t index = 0; index < numbers.size(); ++index) numbers[index] = files[index].get();

        const shm::FirstMessage greeting{
            .greeting = Greeter(victim_.context(), own_, "", 0)
                            .sign(side == shm::connector ? GreetingKind::hello : GreetingKind::welcome,
                                  victim_.address(), shm::ShmParameters{.bell_bit = 1},
                                  bytes_of(address_at(victim_.address().place())))};
        Packet message(bytes_of(greeting).begin(), bytes_of(greeting).end());
        meddler_.spoil(message);
        send_with(message, numbers);
        victim_.poll();
        if (side == shm::connector) send_with(Packet(1), {});
        victim_.poll();
    }

    void send_with(Packet message, std::span<const int> files) const {
        iovec data{message.data(), message.size()};
        std::array<cmsghdr, 4> control{{{CMSG_LEN(files.size_bytes()), SOL_SOCKET, SCM_RIGHTS}}};
        std::copy(files.begin(), files.end(), reinterpret_cast<int*>(&control[1]));
        const msghdr header{.msg_iov = &data,
                            .msg_iovlen = 1,
                            .msg_control = control.data(),
                            .msg_controllen = CMSG_SPACE(files.size_bytes())};
        ::sendmsg(socket_.get(), &header, MSG_NOSIGNAL);
    }

    void grant() {
        const std::size_t size = input_.any<std::uint16_t>();
        const Descriptor memory =
            choose_file(create_shared_memory(MappedHeap::file_size(size)), MappedHeap::file_size(size));
        const shm::Grant grant{.key = input_.below(4), .size = size, .access = FI_REMOTE_READ};
        Packet message(bytes_of(grant).begin(), bytes_of(grant).end());
        meddler_.spoil(message);
        send_with(message, std::array{memory.get()});
        victim_.poll();
    }

    void scribble() {
        if (!segment_) return;
        if (input_.flag()) return forge_record(input_, segment_->rings[side_], writer_.position());
        segment_->signals[input_.below(2)].flags = input_.any<std::uint8_t>();
        segment_->controls[input_.below(2)].consumed = input_.any<std::uint64_t>();
    }

    // With no bell to ring, it is read when the victim learns that we have hung up.
    void write_packet() {
        const MutableBytes room = segment_ ? writer_.reserve(1, 1 + input_.below(9000)) : MutableBytes();
        if (!room.empty()) writer_.commit(room.size());
    }

    void victim_sends() {
        test::End& end = victim_.ends.back();
        if (&end != &victim_.ends.front()) end.send_up_to(end.sent + input_.any<std::uint8_t>());
    }

    Input& input_;
    Meddler meddler_{input_};
    test::Node victim_, bystander_;
    Address own_ = private_address(input_.flag() ? 1 : 3);  // which of two crossed hellos wins
    Descriptor listener_, socket_;
    shm::LinkEnd side_ = shm::connector;
    Mapping mapping_;
    shm::SharedSegment* segment_ = nullptr;
    RingWriter writer_;
};

}  // namespace

void rings(Input& input) {
    static Packet ring(ring_capacity);  // fresh pages would take most of the time
    std::memset(ring.data(), 0, ring.size());
    RingControl control{};
    RingWriter writer(ring.data(), control);
    RingReader reader(ring.data(), control);
    while (!input.empty()) {
        Bytes packet;
        switch (input.below(6)) {
        case 0: {
            const std::size_t least = 1 + input.below(RingWriter::largest_narrow_packet);
            const MutableBytes room = writer.reserve(least, least + input.any<std::uint16_t>());
            if (room.empty()) break;
            check(room.size() >= least && lies_within(room, ring), "a writer's room lies within the ring");
            writer.commit(room.size());
            break;
        }
        case 1:
            if (reader.next(packet) == RingReader::Found::packet)
                check(lies_within(packet, ring), "a packet lies within the ring");
            reader.release();
            break;
        case 2:
            reader.release();
            forge_record(input, ring.data(), control.consumed);
            break;
        case 3:
            control.consumed =
                input.flag() ? input.any<std::uint64_t>() : writer.position() + input.any<std::int16_t>();
            break;
        case 4: writer.widen(input.one_of({wide_ring_capacity, ring_capacity})); break;
        default: check(!writer.consumed(writer.position() + 1), "what was never written is not consumed");
        }
    }
}

void greetings(Input& input) {
    const int before = open_descriptors();
    GreetingRun(input).run();
    check(open_descriptors() == before, "no descriptor is left open");
}

}  // namespace srd::fuzz
