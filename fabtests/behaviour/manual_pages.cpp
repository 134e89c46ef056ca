// Single rules of libfabric's manual pages, which no other file's subject covers.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "harness/accelerator.hpp"
#include "harness/harness.hpp"

namespace {

// FI_MR_DMABUF and its structure, which libfabric 1.17 lacks.
constexpr uint64_t as_dma_buf = 1ULL << 40;
struct DmaBuf {
    int fd;
    uint64_t offset;
    size_t len;
    void* base_addr;
};

constexpr uint32_t version_2 = FI_VERSION(2, 0);

// For a field that libfabric 1.17's structure lacks.
template <class Value>
void set_field(void* structure, size_t offset, Value value) {
    memcpy(static_cast<char*>(structure) + offset, &value,
           sizeof value);  // NOLINT(bugprone-sizeof-expression)
}

std::string text_at(Node& node, fi_addr_t address) {
    Name name;
    OK(fi_av_lookup(node.av, address, name.bytes.data(), &name.size));
    std::array<char, 100> text{};
    size_t size = text.size();
    return fi_av_straddr(node.av, name.bytes.data(), text.data(), &size);
}

}  // namespace

TEST_CASE("the caps of a side narrow it, and never widen the endpoint", "[manual pages]") {
    const Info hints = hints_for({.caps = FI_MSG | FI_TAGGED});
    hints->tx_attr->caps = FI_MSG | FI_SEND;
    hints->rx_attr->caps = FI_TAGGED | FI_RECV | FI_RMA | FI_REMOTE_WRITE;
    const Info info = query(hints);
    REQUIRE(info);
    CHECK((info->tx_attr->caps & (FI_MSG | FI_TAGGED | FI_SEND)) == (FI_MSG | FI_SEND));
    CHECK((info->rx_attr->caps & (FI_MSG | FI_TAGGED | FI_RECV)) == (FI_TAGGED | FI_RECV));
    CHECK(((info->caps | info->rx_attr->caps) & (FI_RMA | FI_REMOTE_WRITE)) == 0);
}

TEST_CASE("hints come back met", "[manual pages]") {
    const Info hints = hints_for({.caps = FI_MSG | FI_HMEM});
    hints->rx_attr->total_buffered_recv = 64 * KiB;
    hints->ep_attr->auth_key_size = 16;
    hints->ep_attr->max_order_waw_size = MiB;
    const Info info = query(hints);
    REQUIRE(info);
    CHECK((has(info->caps, FI_HMEM) && has(info->domain_attr->mr_mode, FI_MR_HMEM)));
    CHECK((info->rx_attr->total_buffered_recv == 64 * KiB && info->ep_attr->auth_key_size == 16));
    CHECK((info->ep_attr->max_order_waw_size >= MiB && has(info->tx_attr->msg_order, FI_ORDER_WAW)));
}

TEST_CASE("an entry refers to the first open fabric and domain that it describes", "[manual pages]") {
    const Info hints = hints_for(on_accelerator() ? with_hmem() : Options());
    std::optional<Node> first(std::in_place), second(std::in_place);
    for (std::optional<Node>* node : {&first, &second}) {
        const Info info = query(hints);
        CHECK((info->fabric_attr->fabric == (*node)->fabric && info->domain_attr->domain == (*node)->domain));
        node->reset();
        CHECK(query(info));
    }
    const Info info = query(hints);
    CHECK((!info->fabric_attr->fabric && !info->domain_attr->domain));
}

TEST_CASE("hints may name an open fabric and domain, also through a hook", "[manual pages][hooked]") {
    const Node node;
    const Info hints = hints_for(on_accelerator() ? with_hmem() : Options());
    hints->fabric_attr->fabric = node.fabric;
    hints->domain_attr->domain = node.domain;
    const Info info = query(hints);
    REQUIRE(info);
    CHECK((info->fabric_attr->fabric == node.fabric && info->domain_attr->domain == node.domain));
}

TEST_CASE("with socket addresses every interface has an entry", "[manual pages]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const Setting any_interface("FI_SRD_IFACE", "");
    std::set<uint32_t> present, listed;
    ifaddrs* interfaces = nullptr;
    REQUIRE(getifaddrs(&interfaces) == 0);
    for (const ifaddrs* entry = interfaces; entry; entry = entry->ifa_next) {
        if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET && (entry->ifa_flags & IFF_UP))
            present.insert(reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr.s_addr);
    }
    freeifaddrs(interfaces);
    if (present.size() < 2) SKIP_BECAUSE("this host has only one IPv4 address");
    const Info entries = query(hints_for({.addr_format = FI_SOCKADDR_IN}));
    for (const fi_info* entry = entries.get(); entry; entry = entry->next)
        listed.insert(static_cast<const sockaddr_in*>(entry->src_addr)->sin_addr.s_addr);
    CHECK(listed == present);
}

TEST_CASE("what libfabric 2 added to hints, receives and regions is met or refused", "[manual pages]") {
    if (fi_version() < version_2) SKIP_BECAUSE("it needs libfabric 2");
    constexpr size_t max_ep_auth_key = 192, max_group_id = 200, base_mr = 96;
    for (const size_t field : {max_ep_auth_key, max_group_id}) {
        const Info hints = hints_for();
        set_field(hints->domain_attr, field, uint32_t{4});
        // The version that we are linked with would leave those fields behind.
        const auto newest = reinterpret_cast<decltype(&fi_getinfo)>(dlsym(RTLD_DEFAULT, "fi_getinfo"));
        fi_info* entries = nullptr;
        CHECK(newest(version_2, nullptr, nullptr, 0, hints.get(), &entries) == -FI_ENODATA);
    }

    constexpr uint64_t tagged_directed_recv = 1ULL << 45;
    Pair pair({.caps = FI_MSG | FI_TAGGED | tagged_directed_recv, .version = version_2});
    Node bystander;
    const fi_addr_t other = pair.b.insert(bystander);
    Buffer untagged(8), tagged(8);
    pair.b.receive(tagged, 0, other);
    OK(fi_recv(pair.b.ep, untagged.data(), 8, nullptr, other, &untagged));
    OK(fi_tinject(pair.a.ep, "12345678", 8, pair.to_b, 0));
    OK(fi_inject(pair.a.ep, "12345678", 8, pair.to_b));
    pair.b.done(&untagged);
    CHECK(tagged.untouched());

    Buffer memory(small);
    const Region whole(pair.a, memory);
    iovec range{memory.data() + 10, small};
    struct {
        fi_mr_attr known;
        std::array<uint64_t, 8> newer{};
    } attributes{{.mr_iov = &range, .iov_count = 1, .access = FI_SEND}};
    set_field<fid_mr*>(&attributes, base_mr, whole.mr);
    Handle<fid_mr> part;
    CHECK(fi_mr_regattr(pair.a.domain, &attributes.known, 0, part.out()) == -FI_EINVAL);
    range.iov_len = 10;
    OK(fi_mr_regattr(pair.a.domain, &attributes.known, 0, part.out()));
    CHECK(fi_close(whole.mr.id()) == -FI_EBUSY);
}

// As NCCL's plugin does to flush a receive.
TEST_CASE("an endpoint that asked only for FI_READ reads its own memory", "[manual pages]") {
    Node node({.caps = FI_RMA | FI_READ});
    Buffer memory(8);
    const Region region(node, memory);
    CHECK(try_read(node, region.at(node.insert(node)), 8) == succeeded);
}

TEST_CASE("a domain's DSCP marks its endpoints' datagrams", "[manual pages]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const Info hints = hints_for();
    hints->domain_attr->tclass = fi_tc_dscp_set(64);
    CHECK_FALSE(query(hints));

    Node node({.traffic_class = fi_tc_dscp_set(26)});
    const SilentPort port;
    const int on = 1;
    REQUIRE(setsockopt(port.socket(), IPPROTO_IP, IP_RECVTOS, &on, sizeof on) == 0);
    REQUIRE(fi_av_insertsvc(node.av, "127.0.0.1", port.service().c_str(), nullptr, 0, nullptr) == 1);
    Buffer out(8);
    node.send(out, 0);
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    msghdr message{.msg_control = control, .msg_controllen = sizeof control};
    until([&] { return recvmsg(port.socket(), &message, MSG_DONTWAIT) >= 0; });
    CHECK(*CMSG_DATA(reinterpret_cast<cmsghdr*>(control)) >> 2 == 26);
    OK(fi_cancel(node.ep.id(), &out));
}

TEST_CASE_METHOD(Pair, "a fence that would wait for matches is refused", "[manual pages][bad input]") {
    const fi_msg message{.addr = to_b};
    CHECK(fi_sendmsg(a.ep, &message, FI_FENCE | FI_MATCH_COMPLETE) == -FI_EBADFLAGS);
}

TEST_CASE("an unknown source is an error even where no completion was asked for", "[manual pages]") {
    Node from, to({.caps = usual_caps | FI_SOURCE_ERR, .selective = true});
    Buffer in(8);
    OK(fi_recv(to.ep, in.data(), 8, nullptr, FI_ADDR_UNSPEC, &in));
    OK(fi_inject(from.ep, "12345678", 8, from.insert(to)));
    CHECK(to.result(&in).err == FI_EADDRNOTAVAIL);
}

TEST_CASE("a counter that is bound to a region with no flag counts nothing", "[manual pages]") {
    Pair pair({.caps = usual_caps | FI_RMA_EVENT});
    Buffer memory(small);
    fid_cntr* const counter = pair.b.open_counter();
    const Region region(pair.b, memory);
    OK(fi_mr_bind(region.mr, &counter->fid, 0));
    CHECK(try_write(pair.a, region.at(pair.to_b), small) == succeeded);
    CHECK(fi_cntr_read(counter) == 0);
}

TEST_CASE("hints that name an open domain get its address format", "[manual pages]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const Node node({.addr_format = FI_SOCKADDR_IN});
    const Info hints = hints_for(on_accelerator() ? with_hmem() : Options());
    hints->domain_attr->domain = node.domain;
    const Info info = query(hints);
    CHECK((info && info->addr_format == FI_SOCKADDR_IN));
    hints->addr_format = FI_SOCKADDR_IN6;
    CHECK_FALSE(query(hints));
}

TEST_CASE("a node may be an address as text, and numeric ones count on as numbers", "[manual pages]") {
    SKIP_ON_EFA_WITHOUT_IP();
    Node node({.addr_format = FI_SOCKADDR});
    const char* const text = "fi_sockaddr_in://127.0.0.1:5000";
    const Info info = query(hints_for(node.options), text);
    REQUIRE(info);
    CHECK(ntohs(static_cast<const sockaddr_in*>(info->dest_addr)->sin_port) == 5000);
    CHECK_FALSE(query(hints_for(node.options), text, "5000"));
    CHECK(query(hints_for(node.options), nullptr, "5000", FI_NUMERICHOST));
    REQUIRE(fi_av_insertsvc(node.av, text, nullptr, nullptr, 0, nullptr) == 1);
    CHECK(text_at(node, 0) == text);
    REQUIRE(fi_av_insertsym(node.av, "127.0.1.255", 2, "6000", 1, nullptr, 0, nullptr) == 2);
    CHECK(text_at(node, 2) == "fi_sockaddr_in://127.0.2.0:6000");

    const struct [[gnu::packed]] {
        sockaddr_in6 of_other_family{
            .sin6_family = AF_INET6, .sin6_port = htons(1), .sin6_addr = in6addr_loopback};
        sockaddr_in good{
            .sin_family = AF_INET, .sin_port = htons(7000), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    } mixed;
    CHECK(fi_av_insert(node.av, &mixed, 2, nullptr, 0, nullptr) == 1);
    CHECK(text_at(node, 3) == "fi_sockaddr_in://127.0.0.1:7000");
}

TEST_CASE("options are read back, and outlast a new name", "[manual pages]") {
    SKIP_ON_EFA_WITHOUT_IP();
    constexpr int shared_memory_permitted = 11, inject_msg_size = 16;
    Node node({.addr_format = FI_SOCKADDR_IN});
    Handle<fid_ep> endpoint;
    OK(fi_endpoint(node.domain, node.info.get(), endpoint.out(), nullptr));
    const size_t wanted = 1234;
    for (const int option : {int{FI_OPT_MIN_MULTI_RECV}, inject_msg_size})
        OK(fi_setopt(endpoint.id(), FI_OPT_ENDPOINT, option, &wanted, sizeof wanted));
    for (const bool permitted : {false, true})
        OK(fi_setopt(endpoint.id(), FI_OPT_ENDPOINT, shared_memory_permitted, &permitted, sizeof permitted));
    sockaddr_in name{
        AF_INET, htons(static_cast<uint16_t>(std::stoi(free_service()))), {htonl(INADDR_LOOPBACK)}};
    OK(fi_setname(endpoint.id(), &name, sizeof name));

    for (const int option : {int{FI_OPT_MIN_MULTI_RECV}, inject_msg_size}) {
        size_t value = 0, size = sizeof value;
        OK(fi_getopt(endpoint.id(), FI_OPT_ENDPOINT, option, &value, &size));
        CHECK(value == wanted);
    }
    bool permitted = false;
    size_t size = sizeof permitted;
    OK(fi_getopt(endpoint.id(), FI_OPT_ENDPOINT, shared_memory_permitted, &permitted, &size));
    CHECK(permitted == over_shm());
}

TEST_CASE_METHOD(Pair, "before version 1.22 an array of descriptors may be unset", "[manual pages]") {
    if (on_accelerator()) SKIP_BECAUSE("it is about host memory");
    auto** const unset = reinterpret_cast<void**>(8);
    Buffer out = pattern(8), in(8), memory(8), fetched(8);
    const Region region(b, memory);
    const Remote place = region.at(to_b);
    const iovec from = out.whole(), into = in.whole();
    const fi_msg receive{
        .msg_iov = &into, .desc = unset, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .context = &in};
    OK(fi_recvmsg(b.ep, &receive, FI_TRANSMIT_COMPLETE));
    POST(fi_sendv(a.ep, &from, unset, 1, to_b, &out));
    POST(fi_writev(a.ep, &from, unset, 1, to_b, place.addr, place.key, &memory));
    a.done(&memory);
    const fi_ioc operand{out.data(), 1};
    fi_ioc result{fetched.data(), 1};
    POST(fi_fetch_atomicv(a.ep, &operand, unset, 1, &result, unset, 1, to_b, place.addr, place.key, FI_UINT64,
                          FI_BOR, &fetched));
    a.done(&fetched);
    b.done(&in);
    CHECK((in == out && fetched == out));
}

TEST_CASE("peers reach a dma-buf that its owner has not mapped, by its offsets", "[manual pages]") {
    if (on_accelerator()) SKIP_BECAUSE("it is about host memory");
    Pair pair({.mr_mode = basic_mr_mode});
    const int file = memfd_create("buffer", MFD_CLOEXEC);
    REQUIRE(ftruncate(file, 16 * KiB) == 0);
    const DmaBuf buffer{file, 5000, 1000, nullptr};
    fi_mr_attr attributes{
        .mr_iov = reinterpret_cast<const iovec*>(&buffer), .iov_count = 1, .access = FI_REMOTE_WRITE};
    Handle<fid_mr> region, refused;
    OK(fi_mr_regattr(pair.b.domain, &attributes, as_dma_buf, region.out()));
    CHECK(try_write(pair.a, {pair.to_b, 5100, fi_mr_key(region)}, small) == succeeded);
    Buffer contents(small);
    CHECK((pread(file, contents.data(), small, 5100) == small && contents == pattern(small)));
    CHECK(try_write(pair.a, {pair.to_b, 4999, fi_mr_key(region)}, small) == access_refused);

    attributes.access |= FI_SEND;
    CHECK(fi_mr_regattr(pair.b.domain, &attributes, as_dma_buf, refused.out()) == -FI_EINVAL);
    CHECK(fi_mr_reg(pair.b.domain, nullptr, 0, FI_SEND, 0, 0, as_dma_buf, refused.out(), nullptr) ==
          -FI_EBADFLAGS);
    close(file);
}

TEST_CASE("regions, counters and domains refuse what their pages say", "[manual pages][bad input]") {
    Node node({.caps = usual_caps | FI_RMA_EVENT});
    Buffer memory(small);
    Handle<fid_mr> refused;
    CHECK(fi_mr_reg(node.domain, memory.data(), small, any_access, 0, FI_KEY_NOTAVAIL, 0, refused.out(),
                    nullptr) == -FI_EKEYREJECTED);
    const Region region(node, memory);
    const iovec beyond{memory.data() + 1, small};
    CHECK(fi_mr_refresh(region.mr, &beyond, 1, 0) == -FI_EINVAL);
    CHECK(fi_mr_refresh(region.mr, nullptr, 0, unknown_flag) == -FI_EBADFLAGS);

    uint64_t flags = unknown_flag;
    fid_cntr* const counter = node.open_counter();
    CHECK(fi_control(&counter->fid, FI_SETOPSFLAG, &flags) == -FI_EBADFLAGS);
    CHECK((fi_control(&counter->fid, FI_GETOPSFLAG, &flags) == 0 && flags == 0));

    fi_eq_attr attributes{};
    OK(fi_eq_open(node.fabric, &attributes, node.eq.out(), nullptr));
    OK(fi_domain_bind(node.domain, node.eq.id(), 0));
    CHECK(fi_close(node.eq.id()) == -FI_EBUSY);
}
