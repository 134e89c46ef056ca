// Counts what transfers ask of efasim's device, on whichever provider FI_PROVIDER names. compare-costs runs
// it in two launches, which meet through two FIFOs.
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <sstream>
#include <vector>

namespace {

constexpr size_t MiB = 1 << 20, largest_size = 16 * MiB, widest_window = 64;
constexpr uint64_t data_tag = 0x1234'5678'9abc'def0, ack_tag = data_tag + 1;
constexpr int writes_in_order_128 = 6 - (0xefa << 16);  // FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES

void require(bool condition, const std::string& otherwise) {
    if (!condition) throw std::runtime_error(otherwise);
}

void check(ssize_t result, const char* call) {
    if (result < 0)
        throw std::runtime_error(call + (": " + std::string(fi_strerror(static_cast<int>(-result)))));
}
#define CHECK(call) check(call, #call)

template <class Function>
Function* of_efasim(const char* name) {
    void* const function = dlsym(RTLD_DEFAULT, name);
    require(function, "it must run under efasim");
    return reinterpret_cast<Function*>(function);
}

constexpr std::array count_names{"commands", "doorbells", "packets", "copied_bytes", "registrations"};
using Counts = std::array<uint64_t, count_names.size()>;

Counts read_counts() {
    Counts counts;
    std::ranges::transform(count_names, counts.begin(), of_efasim<uint64_t(const char*)>("efasim_count"));
    return counts;
}

struct Close {
    void operator()(fi_info* info) const { fi_freeinfo(info); }
    void operator()(auto* object) const { fi_close(&object->fid); }
};
template <class Object>
using Owned = std::unique_ptr<Object, Close>;

// For a call that gives its object through the last argument but one.
template <class Object>
Owned<Object> open_with(auto call, auto... arguments) {
    Object* object = nullptr;
    CHECK(call(arguments..., &object, nullptr));
    return Owned<Object>(object);
}

struct Memory {
    Memory(fid_domain* domain, uint64_t access)
        : region(open_with<fid_mr>(fi_mr_reg, domain, bytes.data(), bytes.size(), access, 0, 0, 0)) {
        of_efasim<void(const void*, size_t)>("efasim_mark_buffer")(bytes.data(), bytes.size());
    }
    // As an MPI's or NCCL's buffers do, it starts a page.
    char* start() { return bytes.data() + -reinterpret_cast<uintptr_t>(bytes.data()) % 4096; }

    std::vector<char> bytes = std::vector<char>(largest_size + 4096);
    Owned<fid_mr> region;
    void* descriptor = fi_mr_desc(region.get());
};

Owned<fi_info> find_provider() {
    const Owned<fi_info> hints(fi_allocinfo());
    hints->caps = FI_TAGGED | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->cq_data_size = 4;
    fi_info* info = nullptr;
    CHECK(fi_getinfo(FI_VERSION(1, 22), nullptr, nullptr, 0, hints.get(), &info));
    return Owned<fi_info>(info);
}

class Rank {
public:
    // Opening a FIFO waits for its other end, so both ranks take them in one order.
    Rank(bool first, const char* forth, const char* back, bool order_blocks) : first_(first) {
        (first ? output_ : input_) = open(forth, (first ? O_WRONLY : O_RDONLY) | O_CLOEXEC);
        (first ? input_ : output_) = open(back, (first ? O_RDONLY : O_WRONLY) | O_CLOEXEC);
        require(input_ >= 0 && output_ >= 0, "cannot open the FIFOs");
        if (order_blocks)
            CHECK(fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, writes_in_order_128, &order_blocks,
                            sizeof(bool)));
        CHECK(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV));
        CHECK(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0));
        CHECK(fi_enable(endpoint_.get()));
        std::array<char, 64> name{};
        size_t size = name.size();
        CHECK(fi_getname(&endpoint_->fid, name.data(), &size));
        require(fi_av_insert(addresses_.get(), exchange(name).data(), 1, &peer_, 0, nullptr) == 1,
                "the peer's address was refused");
        remote_ = exchange(
            fi_rma_iov{reinterpret_cast<uint64_t>(target_.start()), 0, fi_mr_key(target_.region.get())});
    }

    // Each of these makes `count` transfers.
    using Pattern = void (Rank::*)(size_t size, size_t count);
    void ping_pong(size_t size, size_t count) {
        for (size_t done = 0; done < count; done += 2) {
            receive(size, data_tag);
            if (!first_) await(1);
            send(size, data_tag);
            await(first_ ? 2 : 1);
        }
        expect_filled(in_, size);
    }
    void stream(size_t size, size_t count) { stream_with(0, size, count); }
    void stream_more(size_t size, size_t count) { stream_with(FI_MORE, size, count); }
    void write(size_t size, size_t count) { write_with(0, size, count); }
    void write_data(size_t size, size_t count) { write_with(FI_REMOTE_CQ_DATA, size, count); }
    void read(size_t size, size_t count) {
        if (!first_) return;
        in_windows(count, [&](size_t window) {
            for (size_t index = 0; index < window; ++index) access(fi_readmsg, in_, size, 0);
            await(window);
        });
        expect_filled(in_, size);
    }

    // Of both ranks together.
    Counts measure(Pattern pattern, size_t size, size_t count) {
        ++filling_;
        std::memset(out_.start(), filling_, size);
        std::memset(target_.start(), pattern == &Rank::read ? filling_ : ~filling_, size);
        const Counts before = read_counts();
        exchange(true);
        (this->*pattern)(size, count);
        exchange(true);
        Counts counts = read_counts();
        std::ranges::transform(counts, before, counts.begin(), std::minus());
        std::ranges::transform(counts, exchange(counts), counts.begin(), std::plus());
        return counts;
    }

private:
    static void in_windows(size_t count, auto transfer) {
        for (size_t done = 0; done < count; done += widest_window)
            transfer(std::min(widest_window, count - done));
    }

    // An empty message asks for each window.
    void stream_with(uint64_t more, size_t size, size_t count) {
        in_windows(count, [&](size_t window) {
            if (first_) {
                receive(0, ack_tag);
                await(1);
                for (size_t left = window; left-- > 0;) send(size, data_tag, left > 0 ? more : 0);
            } else {
                for (size_t index = 0; index < window; ++index) receive(size, data_tag);
                send(0, ack_tag);
            }
            await(window + !first_);
        });
        if (!first_) expect_filled(in_, size);
    }

    void write_with(uint64_t flags, size_t size, size_t count) {
        in_windows(count, [&](size_t window) {
            for (size_t index = 0; first_ && index < window; ++index)
                access(fi_writemsg, out_, size, flags | FI_DELIVERY_COMPLETE);
            if (first_ || flags) await(window);
        });
        exchange(true);
        if (!first_) expect_filled(target_, size);
    }

    void send(size_t size, uint64_t tag, uint64_t flags = 0) { post(fi_tsendmsg, out_, size, tag, flags); }
    void receive(size_t size, uint64_t tag) { post(fi_trecvmsg, in_, size, tag, 0); }
    void post(auto call, Memory& memory, size_t size, uint64_t tag, uint64_t flags) {
        const iovec part{memory.start(), size};
        const fi_msg_tagged message{&part, &memory.descriptor, 1, peer_, tag};
        insist([&] { return call(endpoint_.get(), &message, flags | FI_COMPLETION); });
    }
    void access(auto call, Memory& memory, size_t size, uint64_t flags) {
        const iovec part{memory.start(), size};
        remote_.len = size;
        const fi_msg_rma message{&part, &memory.descriptor, 1, peer_, &remote_, 1, nullptr, 42};
        insist([&] { return call(endpoint_.get(), &message, flags | FI_COMPLETION); });
    }
    void insist(auto call) {
        ssize_t result = 0;
        while ((result = call()) == -FI_EAGAIN) progress();
        check(result, "a transfer");
    }

    void progress() {
        std::array<fi_cq_data_entry, widest_window> entries;
        const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
        if (fi_cq_err_entry error{}; count == -FI_EAVAIL && fi_cq_readerr(queue_.get(), &error, 0) > 0)
            check(-error.err, "a completion");
        if (count == -FI_EAGAIN) return void(sched_yield());
        check(count, "fi_cq_read");
        completions_ += count;
    }
    void await(size_t count) {
        while (completions_ < count) progress();
        completions_ -= count;
    }
    void expect_filled(Memory& memory, size_t size) const {
        require(std::memcmp(memory.start(), out_start_, size) == 0, "the bytes that arrived are wrong");
    }

    // Also a barrier, outside the fabric.
    template <class Value>
    Value exchange(Value value) {
        require(::write(output_, &value, sizeof value) == sizeof value, "the peer has gone");
        for (pollfd wanted{input_, POLLIN, 0}; poll(&wanted, 1, 0) == 0;) progress();
        require(::read(input_, &value, sizeof value) == sizeof value, "the peer has gone");
        return value;
    }

    bool first_;
    int input_ = -1, output_ = -1;
    fi_cq_attr queue_shape_{.size = 4096, .format = FI_CQ_FORMAT_DATA};
    fi_av_attr addresses_shape_{.type = FI_AV_TABLE};
    Owned<fi_info> info_ = find_provider();
    Owned<fid_fabric> fabric_ = open_with<fid_fabric>(fi_fabric, info_->fabric_attr);
    Owned<fid_domain> domain_ = open_with<fid_domain>(fi_domain, fabric_.get(), info_.get());
    Owned<fid_cq> queue_ = open_with<fid_cq>(fi_cq_open, domain_.get(), &queue_shape_);
    Owned<fid_av> addresses_ = open_with<fid_av>(fi_av_open, domain_.get(), &addresses_shape_);
    Memory out_{domain_.get(), FI_SEND | FI_WRITE}, in_{domain_.get(), FI_RECV | FI_READ};
    Memory target_{domain_.get(), FI_REMOTE_READ | FI_REMOTE_WRITE};
    Owned<fid_ep> endpoint_ = open_with<fid_ep>(fi_endpoint, domain_.get(), info_.get());
    const char* out_start_ = out_.start();
    fi_addr_t peer_ = FI_ADDR_UNSPEC;
    fi_rma_iov remote_{};
    size_t completions_ = 0;
    char filling_ = 0;
};

const std::map<std::string, Rank::Pattern> patterns{
    {"ping-pong", &Rank::ping_pong}, {"stream", &Rank::stream},        {"stream-more", &Rank::stream_more},
    {"write", &Rank::write},         {"writedata", &Rank::write_data}, {"read", &Rank::read}};

// After a round that warms up, the lowest of three, so that a stall of the machine does not count.
void report(Rank& rank, const std::string& name, size_t size) {
    require(patterns.contains(name) && size > 0 && size <= largest_size, "a pattern or a size is unknown");
    const size_t count = std::clamp<size_t>(8 * MiB / size, 2, name == "ping-pong" ? 256 : 1024) & ~size_t{1};
    rank.measure(patterns.at(name), size, count);
    Counts lowest;
    lowest.fill(UINT64_MAX);
    for (int round = 0; round < 3; ++round) {
        std::ranges::transform(lowest, rank.measure(patterns.at(name), size, count), lowest.begin(),
                               std::ranges::min);
    }
    std::cout << name << ' ' << size << ' ' << count;
    for (const uint64_t value : lowest) std::cout << ' ' << value;
    std::cout << std::endl;
}

}  // namespace

int main(int count, char** words) try {
    require(count == 7, "usage: first|second FIFO FIFO plain|blocks 'PATTERN...' 'SIZE...'");
    Rank rank(std::string(words[1]) == "first", words[2], words[3], std::string(words[4]) == "blocks");
    std::istringstream names(words[5]);
    for (std::string name; names >> name;) {
        std::istringstream sizes(words[6]);
        for (size_t size = 0; sizes >> size;) report(rank, name, size);
    }
} catch (const std::exception& error) {
    std::cerr << "srd-efa-costs: " << error.what() << '\n';
    return 1;
}
