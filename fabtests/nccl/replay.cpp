// Makes aws-ofi-nccl's libfabric calls without the plugin, between a sending and a receiving thread.
// Usage: nccl-replay sendrecv|rdma [--allow-shm]
// The plugin forbids shared memory unless it was built with headers that lack the option.
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "rank.hpp"

namespace {

constexpr std::size_t largest = std::size_t{4} << 20;
constexpr std::size_t mailbox_slots = 8;
constexpr std::size_t eager_header = 8, eager_size = 8192;
constexpr std::uint64_t tag = (std::uint64_t{1} << 32) + 1;
constexpr std::uint64_t eager_data = 0xfedcba98, inline_word = 0x0123456789abcdef;

// The connect message, and the reply to it.
struct Greeting {
    Name manager, data, control;
    std::uint64_t mailbox_address, mailbox_key;
};

// A receiver's offer of a buffer, which it writes into the sender's mailbox.
struct Offer {
    std::uint64_t address, key;
    std::array<std::uint16_t, 23> copies;  // of the number, to show an entry that is only partly there
    std::uint16_t number;                  // polled
};
static_assert(sizeof(Offer) == 64);

// Large ones for each way of moving data, then enough small ones to reuse every slot many times.
std::vector<std::size_t> message_sizes() {
    std::vector<std::size_t> sizes{1, 64, 1025, 8192, 65537, 1 << 20, largest};
    for (std::size_t size = 100; size < 200; ++size) sizes.push_back(size);
    return sizes;
}

class Peer {
public:
    Peer(Protocol protocol, bool allow_shared_memory)
        : protocol_(protocol), rank_(protocol, allow_shared_memory) {}

    const Name& handle() const { return manager_.name; }

    void run_sender(const Name& listener) {
        greet(listener);
        await_greeting();
        for (Memory memory : {Memory::host, Memory::cuda}) {
            use(memory);
            for (std::size_t size : message_sizes()) {
                payload_->write(pattern(size, ++number_));
                protocol_ == Protocol::rdma ? write_when_offered(size) : send_tagged(size);
            }
            if (protocol_ == Protocol::rdma) send_eager();
        }
    }

    void run_receiver() {
        await_greeting();
        greet(peer_.manager);
        for (Memory memory : {Memory::host, Memory::cuda}) {
            use(memory);
            Operation eager;
            if (protocol_ == Protocol::rdma) post_bounce_buffer(eager);
            for (std::size_t size : message_sizes()) {
                ++number_;
                require(!eager.done, "writes with CQ data use no receive");
                auto entry = protocol_ == Protocol::rdma ? offer_and_wait() : receive_tagged();
                require(entry.len == size, "a completion has its message's length");
                require(payload_->holds(pattern(size, number_)), "a message is intact");
                flush(size);
            }
            if (protocol_ == Protocol::rdma) receive_eager(eager);
        }
    }

    // The peer's last operations may still need an answer.
    void finish(std::atomic<int>& running) {
        --running;
        rank_.until([&] { return running == 0; });
    }

private:
    void use(Memory memory) {
        payload_ = &rank_.allocate(memory, largest);
        payload_region_ = rank_.enrol(*payload_);
    }

    void greet(const Name& to) {
        Greeting ours{manager_.name, data_.name, control_.name, mailbox_region_.address, mailbox_region_.key};
        std::memcpy(scratch_.data(), &ours, sizeof ours);
        fi_addr_t address = manager_.insert(to);
        rank_.complete([&](void* context) {
            return fi_send(manager_.ep, scratch_.data(), sizeof ours, scratch_region_.descriptor, address,
                           context);
        });
    }

    // The listener has never heard of the one who connects.
    void await_greeting() {
        auto entry = rank_.complete([&](void* context) {
            return fi_recv(manager_.ep, scratch_.data(), scratch_.size(), scratch_region_.descriptor,
                           FI_ADDR_UNSPEC, context);
        });
        require(entry.len == sizeof peer_, "a connect message is whole");
        std::memcpy(&peer_, scratch_.data(), sizeof peer_);
        data_.insert(peer_.data);  // the plugin inserts a name again for each connection
        peer_data_ = data_.insert(peer_.data);
    }

    void send_tagged(std::size_t size) {
        rank_.complete([&](void* context) {
            return fi_tsend(data_.ep, payload_->data(), size, payload_region_.descriptor, peer_data_, tag,
                            context);
        });
    }

    fi_cq_tagged_entry receive_tagged() {
        auto entry = rank_.complete([&](void* context) {
            return fi_trecv(data_.ep, payload_->data(), largest, payload_region_.descriptor, FI_ADDR_UNSPEC,
                            tag, 0, context);
        });
        require(entry.tag == tag, "a completion has its message's tag");
        return entry;
    }

    // A read from oneself, which on hardware makes received data visible to the GPU.
    void flush(std::size_t size) {
        std::size_t length = std::min<std::size_t>(size, 4);
        rank_.complete([&](void* context) {
            return fi_read(data_.ep, scratch_.data(), length, scratch_region_.descriptor, self_,
                           payload_region_.address, payload_region_.key, context);
        });
        require(scratch_.holds(pattern(length, number_)), "the flush reads what was received");
    }

    std::size_t slot_offset() const { return number_ % mailbox_slots * sizeof(Offer); }

    // The sender never inserts our control endpoint: the first offer can precede that in the plugin too.
    fi_cq_tagged_entry offer_and_wait() {
        Offer offer{payload_region_.address, payload_region_.key, {}, number_};
        offer.copies.fill(number_);
        std::memcpy(scratch_.data(), &offer, sizeof offer);
        if (peer_control_ == FI_ADDR_NOTAVAIL) peer_control_ = control_.insert(peer_.control);
        rank_.complete([&](void* context) {
            return fi_write(control_.ep, scratch_.data(), sizeof offer, scratch_region_.descriptor,
                            peer_control_, peer_.mailbox_address + slot_offset(), peer_.mailbox_key, context);
        });
        auto entry = rank_.next_arrival();
        require((entry.flags & FI_REMOTE_CQ_DATA) && entry.data == number_, "a write brings its CQ data");
        return entry;
    }

    void write_when_offered(std::size_t size) {
        auto& slot = *reinterpret_cast<Offer*>(mailbox_.data() + slot_offset());
        rank_.until([&] { return std::atomic_ref(slot.number).load() == number_; });
        const Offer offer = slot;
        require(std::ranges::count(offer.copies, number_) == std::ssize(offer.copies),
                "the last bytes of a control entry arrive last");
        rank_.complete([&](void* context) {
            return fi_writedata(data_.ep, payload_->data(), size, payload_region_.descriptor, number_,
                                peer_data_, offer.address, offer.key, context);
        });
    }

    void post_bounce_buffer(Operation& operation) {
        iovec range{bounce_.data(), bounce_.size()};
        void* descriptor = bounce_region_.descriptor;
        rank_.post(operation, [&](void* context) {
            fi_msg message{&range, &descriptor, 1, FI_ADDR_UNSPEC, context, 0};
            return fi_recvmsg(data_.ep, &message, FI_MORE);
        });
    }

    // Waits for the receiver's inline write, then sends a header from host memory and a payload in one.
    void send_eager() {
        auto& word = *reinterpret_cast<std::uint64_t*>(mailbox_.data() + mailbox_slots * sizeof(Offer));
        rank_.until([&] { return std::atomic_ref(word).load() == inline_word + number_; });

        scratch_.write(pattern(eager_header, 0));
        payload_->write(pattern(eager_size, ++number_));
        iovec parts[] = {{scratch_.data(), eager_header}, {payload_->data(), eager_size}};
        void* descriptors[] = {scratch_region_.descriptor, payload_region_.descriptor};
        rank_.complete([&](void* context) {
            fi_msg message{parts, descriptors, 2, peer_data_, context, eager_data};
            return fi_sendmsg(data_.ep, &message, FI_REMOTE_CQ_DATA);
        });
    }

    // An eager message gets from the bounce buffer to its place by a read from oneself.
    void receive_eager(const Operation& operation) {
        std::uint64_t word = inline_word + number_++;
        iovec source{&word, sizeof word};
        fi_rma_iov target{peer_.mailbox_address + mailbox_slots * sizeof(Offer), sizeof word,
                          peer_.mailbox_key};
        Operation write;
        rank_.post(write, [&](void* context) {
            fi_msg_rma message{&source, nullptr, 1, peer_data_, &target, 1, context, 0};
            return fi_writemsg(data_.ep, &message, FI_INJECT);
        });
        word = 0;  // an injected buffer is free at once
        rank_.wait(write);

        auto entry = rank_.wait(operation);
        require((entry.flags & FI_REMOTE_CQ_DATA) && entry.data == eager_data,
                "a message brings its CQ data");
        require(entry.len == eager_header + eager_size && bounce_.holds(pattern(eager_header, 0)),
                "both parts of an eager message arrive");
        rank_.complete([&](void* context) {
            return fi_read(data_.ep, payload_->data(), eager_size, payload_region_.descriptor, self_,
                           bounce_region_.address + eager_header, bounce_region_.key, context);
        });
        require(payload_->holds(pattern(eager_size, number_)), "an eager message is intact");
    }

    const Buffer& zeroed(std::size_t size) {
        const Buffer& buffer = rank_.allocate(Memory::host, size);
        std::memset(buffer.data(), 0, buffer.size());
        return buffer;
    }

    Protocol protocol_;
    Rank rank_;
    Endpoint manager_ = rank_.open_endpoint();
    Endpoint data_ = rank_.open_endpoint();
    Endpoint control_ = protocol_ == Protocol::rdma ? rank_.open_endpoint(FI_TC_LOW_LATENCY) : Endpoint{};
    fi_addr_t self_ = data_.insert(data_.name);
    const Buffer& scratch_ = zeroed(sizeof(Greeting));
    const Buffer& mailbox_ = zeroed((mailbox_slots + 1) * sizeof(Offer));
    const Buffer& bounce_ = zeroed(eager_header + eager_size);
    Region scratch_region_ = rank_.enrol(scratch_);
    Region mailbox_region_ = rank_.enrol(mailbox_);
    Region bounce_region_ = rank_.enrol(bounce_);

    Greeting peer_{};
    fi_addr_t peer_data_ = FI_ADDR_NOTAVAIL, peer_control_ = FI_ADDR_NOTAVAIL;
    const Buffer* payload_ = nullptr;
    Region payload_region_{};
    std::uint16_t number_ = 0;  // of the current message
};

}  // namespace

int main(int argc, char** argv) {
    std::vector<std::string> words(argv + 1, argv + argc);
    bool allow_shared_memory = std::erase(words, "--allow-shm") != 0;
    if (words.size() != 1 || (words[0] != "sendrecv" && words[0] != "rdma")) {
        std::fputs("Usage: nccl-replay sendrecv|rdma [--allow-shm]\n", stderr);
        return 2;
    }
    Protocol protocol = words[0] == "rdma" ? Protocol::rdma : Protocol::sendrecv;

    std::promise<Name> handle;
    std::atomic<int> running = 2;
    std::jthread listener([&] {
        enter_cuda();
        Peer peer(protocol, allow_shared_memory);
        handle.set_value(peer.handle());
        peer.run_receiver();
        peer.finish(running);
    });
    enter_cuda();
    Peer peer(protocol, allow_shared_memory);
    peer.run_sender(handle.get_future().get());
    peer.finish(running);
}
