// fi_getinfo, and the settings.
#include <netinet/in.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "harness/harness.hpp"

namespace {

constexpr uint64_t comm = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t atomic_orders =
    FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;

bool offered(const std::function<void(fi_info&)>& change) {
    const Info hints = hints_for();
    change(*hints);
    return query(hints) != nullptr;
}

}  // namespace

TEST_CASE("without hints srd lists each device for RDM, DGRAM and then MSG, with nothing stacked", "[info]") {
    const Info list = query(nullptr);
    std::vector<fi_ep_type> types;
    std::set<std::string> devices;
    for (const fi_info* entry = list.get(); entry; entry = entry->next) {
        const std::string provider = entry->fabric_attr->prov_name;
        if (!provider.starts_with("srd")) continue;
        CHECK(provider == "srd");
        CHECK(entry->mode == 0);
        if (entry->ep_attr->type == FI_EP_RDM)
            CHECK(has(entry->caps, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC));
        types.push_back(entry->ep_attr->type);
        devices.insert(entry->domain_attr->name);
    }
    REQUIRE(!devices.empty());
    std::vector expected(devices.size(), FI_EP_RDM);
    expected.insert(expected.end(), devices.size(), FI_EP_DGRAM);
    expected.insert(expected.end(), devices.size(), FI_EP_MSG);
    CHECK(types == expected);
}

TEST_CASE("the limits are what MPI libraries need", "[info]") {
    const Info info = query(hints_for({.caps = usual_caps | comm}));
    REQUIRE(info);
    CHECK(has(info->caps, usual_caps | comm));
    CHECK(info->mode == 0);
    CHECK(info->addr_format == FI_FORMAT_UNSPEC);
    CHECK(info->ep_attr->max_msg_size > 8192 * MiB);
    CHECK(info->ep_attr->mem_tag_format >> 63 == 1);
    CHECK(info->tx_attr->inject_size >= 16);
    CHECK(info->tx_attr->iov_limit >= 2);
    CHECK(info->rx_attr->iov_limit >= 2);
    CHECK(has(info->tx_attr->msg_order & info->rx_attr->msg_order, FI_ORDER_SAS));
    CHECK(info->domain_attr->cq_data_size >= 4);
    CHECK(info->domain_attr->mr_key_size == 8);
    CHECK(info->domain_attr->resource_mgmt == FI_RM_ENABLED);
    CHECK(info->domain_attr->data_progress == FI_PROGRESS_MANUAL);
    CHECK(info->domain_attr->max_ep_tx_ctx >= 4);
    CHECK(info->domain_attr->max_ep_stx_ctx > 0);
    if (info->nic) CHECK((info->nic->device_attr && info->nic->bus_attr && info->nic->link_attr));
}

TEST_CASE("the hints of known clients are met, and their choices come back", "[info]") {
    const auto [client, minor, options] = GENERATE(table<std::string, int, Options>({
        {"Open MPI mtl", 5,
         Options{.caps = FI_TAGGED | FI_DIRECTED_RECV | comm,
                 .threading = FI_THREAD_DOMAIN,
                 .op_flags = FI_COMPLETION,
                 .av_type = FI_AV_MAP}},
        {"Open MPI btl", 9,
         Options{.caps = FI_RMA | FI_ATOMIC,
                 .mr_mode = basic_mr_mode,
                 .threading = FI_THREAD_SAFE,
                 .op_flags = FI_DELIVERY_COMPLETE}},
        {"MPICH", 17,
         Options{.caps = usual_caps | FI_MULTI_RECV,
                 .threading = FI_THREAD_DOMAIN,
                 .progress = FI_PROGRESS_MANUAL,
                 .order = FI_ORDER_SAS | atomic_orders,
                 .op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE}},
        {"OpenSHMEM", 5,
         Options{.caps = FI_RMA | FI_ATOMIC | FI_RMA_EVENT,
                 .threading = FI_THREAD_COMPLETION,
                 .progress = FI_PROGRESS_AUTO,
                 .op_flags = FI_DELIVERY_COMPLETE}},
    }));
    INFO(client);
    const Info hints = hints_for(options);
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    const Info info = query(hints, nullptr, nullptr, 0, FI_VERSION(1, minor));
    REQUIRE(info);
    CHECK(has(info->caps, options.caps));
    CHECK(info->mode == 0);
    CHECK(info->domain_attr->threading == options.threading);
    CHECK(info->domain_attr->av_type == options.av_type);
    CHECK(info->tx_attr->op_flags == options.op_flags);
    CHECK(has(info->tx_attr->msg_order, options.order));
    if (options.progress != FI_PROGRESS_UNSPEC) CHECK(info->domain_attr->data_progress == options.progress);
}

TEST_CASE("hints may leave out whole attribute blocks", "[info]") {
    CHECK(offered([](fi_info& hints) {
        free(std::exchange(hints.rx_attr, nullptr));
        free(std::exchange(hints.tx_attr, nullptr));
    }));
}

TEST_CASE("primary capabilities are granted only when asked for", "[info]") {
    const Info info = query(hints_for({.caps = FI_TAGGED}));
    REQUIRE(info);
    CHECK(has(info->caps, FI_TAGGED | FI_SEND | FI_RECV));
    CHECK((info->caps & (FI_MSG | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV)) == 0);
}

TEST_CASE("mr_mode holds only bits that were offered", "[info]") {
    const int mode = GENERATE(0, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY, +basic_mr_mode,
                              basic_mr_mode | FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_RAW);
    const Info info = query(hints_for({.mr_mode = mode}));
    REQUIRE(info);
    CHECK(info->domain_attr->mr_mode == (mode & basic_mr_mode));
}

TEST_CASE("hints that cannot be met match nothing", "[info]") {
    const Info best = query(hints_for());
    REQUIRE(best);
    CHECK_FALSE(offered([](fi_info& h) { h.ep_attr->type = FI_EP_MSG; }));
    CHECK_FALSE(offered([](fi_info& h) { h.ep_attr->type = FI_EP_DGRAM; }));
    CHECK_FALSE(offered([](fi_info& h) { h.ep_attr->tx_ctx_cnt = 17; }));
    CHECK_FALSE(offered([](fi_info& h) { h.ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT; }));
    CHECK_FALSE(offered([](fi_info& h) { h.ep_attr->protocol = FI_PROTO_IWARP; }));
    CHECK_FALSE(offered([](fi_info& h) { h.caps |= FI_COLLECTIVE; }));
    CHECK_FALSE(offered([](fi_info& h) { h.caps |= FI_MULTICAST; }));
    CHECK_FALSE(offered([](fi_info& h) { h.rx_attr->total_buffered_recv = SIZE_MAX; }));
    CHECK_FALSE(offered([](fi_info& h) { h.fabric_attr->prov_version = FI_VERSION(99, 0); }));
    CHECK_FALSE(offered([](fi_info& h) { h.addr_format = FI_SOCKADDR_IB; }));
    CHECK_FALSE(offered([](fi_info& h) { h.domain_attr->cq_data_size = 64; }));
    CHECK_FALSE(offered([](fi_info& h) { h.domain_attr->name = strdup("no-such-domain"); }));
    CHECK_FALSE(offered([](fi_info& h) { h.fabric_attr->name = strdup("no-such-fabric"); }));
    CHECK_FALSE(offered([](fi_info& h) { h.tx_attr->inject_size = 1024 * MiB; }));
    CHECK_FALSE(offered([&](fi_info& h) { h.tx_attr->iov_limit = best->tx_attr->iov_limit + 1; }));
    CHECK_FALSE(offered([&](fi_info& h) { h.tx_attr->rma_iov_limit = best->tx_attr->rma_iov_limit + 1; }));
    CHECK_FALSE(query(hints_for(), "not an address", "4000", FI_NUMERICHOST));
}

TEST_CASE("an entry can be given back as hints", "[info]") {
    const Info first = query(hints_for());
    REQUIRE(first);
    const Info second = query(Info(fi_dupinfo(first.get())));
    REQUIRE(second);
    CHECK(second->caps == first->caps);
    CHECK(std::string(second->domain_attr->name) == first->domain_attr->name);
}

TEST_CASE("every setting is declared, as a string", "[settings]") {
    fi_param* params = nullptr;
    int count = 0;
    OK(fi_getparams(&params, &count));
    std::set<std::string> strings;
    for (int i = 0; i < count; ++i) {
        if (params[i].type == FI_PARAM_STRING) strings.insert(params[i].name);
    }
    fi_freeparams(params);
    for (const char* name :
         {"DEVICE", "SHM", "IFACE", "PORTS", "STRICT_AH", "TIMEOUT_MS", "FAULTS", "STATS"}) {
        INFO(name);
        CHECK(strings.contains(std::string("FI_SRD_") + name));
    }
}

TEST_CASE("FI_RMA_EVENT leaves no mr_mode bit required", "[info]") {
    const Info info = query(hints_for({.caps = usual_caps | FI_RMA_EVENT, .mr_mode = basic_mr_mode}));
    REQUIRE(info);
    CHECK(info->domain_attr->mr_mode == 0);
}

TEST_CASE("hints that name an open domain get that domain's mr_mode", "[info]") {
    const Node node({.mr_mode = EACH_MR_MODE});
    const Info hints = hints_for({.caps = node.info->caps, .mr_mode = basic_mr_mode | FI_MR_HMEM});
    hints->domain_attr->domain = node.domain;
    const Info info = query(hints);
    REQUIRE(info);
    CHECK(info->domain_attr->mr_mode == node.info->domain_attr->mr_mode);
}

TEST_CASE("a bad setting is refused by name, and breaks nothing", "[settings][bad input]") {
    const auto [name, value] = GENERATE(table<const char*, const char*>({
        {"FI_SRD_DEVICE", "pigeon"},
        {"FI_SRD_SHM", "perhaps"},
        {"FI_SRD_IFACE", "no-such-nic0"},
        {"FI_SRD_PORTS", "5000-4000"},
        {"FI_SRD_PORTS", "70000-70001"},
        {"FI_SRD_STRICT_AH", "2x"},
        {"FI_SRD_TIMEOUT_MS", "-1"},
        {"FI_SRD_FAULTS", "loss=150%"},
        {"FI_SRD_FAULTS", "gremlins=1"},
        {"FI_SRD_UNEXPECTED_BYTES", "12 parsecs"},
    }));
    INFO(name << '=' << value);
    if (over_efa() && contains(name, "IFACE")) SKIP_BECAUSE("EFA uses no interface");
    Node node;
    Handle<fid_domain> domain;
    {
        const Setting setting(name, value);
        const CapturedStderr captured;
        CHECK_FALSE(query(hints_for()));
        CHECK(fi_domain(node.fabric, node.info.get(), domain.out(), nullptr) == -FI_EINVAL);
        CHECK(contains(captured.text(), name));
    }
    CHECK(fi_domain(node.fabric, node.info.get(), domain.out(), nullptr) == 0);
}

TEST_CASE("naming an absent device is an error, not a fallback", "[settings][bad input]") {
    if (over_efa() || access("/sys/class/infiniband_verbs/uverbs0", F_OK) == 0)
        SKIP_BECAUSE("this host has an RDMA device");
    const Setting setting("FI_SRD_DEVICE", "efa");
    const CapturedStderr captured;
    CHECK_FALSE(query(hints_for()));
    CHECK(contains(captured.text(), "FI_SRD_DEVICE"));
}

TEST_CASE("settings take any case, stray spaces and units", "[settings]") {
    const auto [name, value] = GENERATE(table<const char*, const char*>({
        {"FI_SRD_DEVICE", " UDP "},
        {"FI_SRD_STRICT_AH", "Yes"},
        {"FI_SRD_STRICT_AH", "off"},
        {"FI_SRD_IFACE", "127.0.0.1"},
        {"FI_SRD_IFACE", "127.0.0.0/8"},
        {"FI_SRD_UNEXPECTED_BYTES", "64k"},
        {"FI_SRD_UNEXPECTED_BYTES", "1MiB"},
        {"FI_SRD_FAULTS", "delay=200us,seed=7"},
    }));
    INFO(name << '=' << value);
    const Setting setting(name, value);
    Pair pair;
    CHECK(works(pair.a, pair.to_b, pair.b));
}

TEST_CASE("FI_SRD_PORTS bounds the port of an endpoint", "[settings]") {
    SKIP_ON_EFA_WITHOUT_IP();
    const Setting setting("FI_SRD_PORTS", "21000-21199");
    Pair pair({.addr_format = FI_SOCKADDR_IN});
    for (const Node* node : {&pair.a, &pair.b}) {
        sockaddr_in address;
        memcpy(&address, node->name().bytes.data(), sizeof address);
        CHECK(ntohs(address.sin_port) >= 21000);
        CHECK(ntohs(address.sin_port) <= 21199);
    }
    CHECK(works(pair.a, pair.to_b, pair.b));
}

TEST_CASE("FI_SRD_STATS prints the counters when an endpoint closes", "[settings]") {
    const bool asked = GENERATE(true, false);
    const Setting setting("FI_SRD_STATS", asked ? "1" : "0");
    const CapturedStderr captured;
    {
        Node node;
        deliver(node, node.insert(node), node);
    }
    const std::string text = captured.text();
    INFO(text);
    CHECK(contains(text, "srd stats: pid=" + std::to_string(getpid()) + " ") == asked);
    CHECK(contains(text, " messages_sent=1") == asked);
}
