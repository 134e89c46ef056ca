// Finding devices, doing without one, and meeting their limits.
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "launch.hpp"

namespace {

// libfabric reads it once, so it must be set before the rerun.
Setting log_level(const char* level) { return {"FI_LOG_LEVEL", level}; }

bool logged(const CapturedStderr& captured, const std::string& level, const std::string& words) {
    std::istringstream lines(captured.text());
    UNSCOPED_INFO(lines.str());
    for (std::string line; std::getline(lines, line);) {
        if (contains(line, ":srd:") && contains(line, '<' + level + '>') && contains(line, words))
            return true;
    }
    return false;
}

}  // namespace

TEST_CASE("each device has an fi_info, with its nic and PCI details", "[devices]") {
    if (!in_launch({"--devices", "2"})) return;
    Info list = query(hints_for());
    std::vector<Info> copies;
    for (const fi_info* info = list.get(); info; info = info->next) copies.emplace_back(fi_dupinfo(info));
    list.reset();
    REQUIRE(copies.size() == 2);

    for (size_t i = 0; i < copies.size(); ++i) {
        const std::string name = "efa_" + std::to_string(i);
        CHECK(copies[i]->domain_attr->name == name);
        const fid_nic* nic = copies[i]->nic;
        REQUIRE(nic);
        CHECK(nic->device_attr->name == name);
        CHECK(nic->device_attr->vendor_id == std::string("0x1d0f"));
        CHECK(nic->device_attr->device_id == std::string("0xefa2"));
        CHECK(nic->bus_attr->bus_type == FI_BUS_PCI);
        CHECK(nic->bus_attr->attr.pci.bus_id == i);
        CHECK(nic->bus_attr->attr.pci.device_id == 6);
        CHECK(nic->link_attr->state == FI_LINK_UP);
        CHECK(nic->link_attr->mtu > 0);
        CHECK(nic->link_attr->speed == 100'000'000'000);

        const std::string text = fi_tostr(copies[i].get(), FI_TYPE_INFO);
        INFO(text);
        CHECK(contains(text, "vendor_id: 0x1d0f"));
        CHECK(contains(text, nic->link_attr->address));

        const Info hints = hints_for();
        hints->domain_attr->name = strdup(name.c_str());
        const Info chosen = query(hints);
        REQUIRE((chosen && !chosen->next));
        CHECK(chosen->nic->link_attr->address == std::string(nic->link_attr->address));
    }
    CHECK(copies[0]->nic->link_attr->address != std::string(copies[1]->nic->link_attr->address));
}

TEST_CASE("FI_SRD_IFACE chooses a device by its name or PCI address", "[devices][bad input]") {
    if (!in_launch({"--devices", "2"})) return;
    const Setting device("FI_SRD_DEVICE", GENERATE("efa", "auto"));
    for (const char* name : {"efa_1", " EFA_1\r", "0000:01:06.0"}) {
        const Setting choice("FI_SRD_IFACE", name);
        const Info chosen = query(hints_for());
        REQUIRE((chosen && !chosen->next));
        CHECK(chosen->domain_attr->name == std::string("efa_1"));
    }
    const std::string absent = std::string("efa_2") + getenv("FI_SRD_DEVICE");
    const Setting choice("FI_SRD_IFACE", absent);
    const CapturedStderr captured;
    fi_info* none = nullptr;
    CHECK(fi_getinfo(api_version, nullptr, nullptr, 0, hints_for().get(), &none) != 0);
    CHECK((contains(captured.text(), "the EFA devices here are efa_0 (") &&
           contains(captured.text(), "efa_1 (")));
}

TEST_CASE("a device's domains share one opening of it, which ends with the last", "[devices]") {
    if (!in_launch()) return;
    const auto openings = [] {
        int count = 0;
        std::error_code closed;
        for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
            count += contains(std::filesystem::read_symlink(entry, closed), "memfd:efasim");
        return count;
    };
    query(hints_for());
    const int of_other_providers = openings();
    {
        Pair pair;
        deliver(pair.a, pair.to_b, pair.b);
        CHECK(openings() == of_other_providers + 1);
    }
    CHECK(openings() == of_other_providers);
}

TEST_CASE("auto takes EFA, unless the program asks for a port", "[devices]") {
    if (!in_launch()) return;
    const Setting device("FI_SRD_DEVICE", "auto");
    Pair efa, udp({.addr_format = FI_SOCKADDR_IN});
    deliver(efa.a, efa.to_b, efa.b);
    deliver(udp.a, udp.to_b, udp.b);
    CHECK(efa.a.stat("efa_packets_sent") > 0);
    CHECK(udp.a.stat("udp_packets_sent") > 0);
}

TEST_CASE("auto without a device falls back to UDP, and logs why", "[devices]") {
    if (access("/sys/class/infiniband_verbs/uverbs0", F_OK) == 0)
        SKIP_BECAUSE("this host has an RDMA device");
    const Setting level = log_level("info"), device("FI_SRD_DEVICE", "auto");
    if (!rerun_behind({})) return;
    const CapturedStderr captured;
    Pair pair;
    deliver(pair.a, pair.to_b, pair.b);
    CHECK(pair.a.stat("udp_packets_sent") > 0);
    CHECK(logged(captured, "info", "using UDP, since rdma-core finds no active EFA device"));
}

TEST_CASE("a refused queue pair names the limit", "[devices][bad input]") {
    const Setting level = log_level("warn");
    if (!in_launch({"--max-qp", "2"})) return;
    Pair pair;
    const CapturedStderr captured;
    CHECK_THROWS_WITH(pair.a.open_endpoint(), Catch::Matchers::EndsWith(fi_strerror(FI_ENOMEM)));
    CHECK(logged(captured, "warn", "max_qp is 2"));
    CHECK(works(pair.a, pair.to_b, pair.b));
    OK(pair.b.ep.close());
    CHECK_NOTHROW(pair.a.open_endpoint());
}

TEST_CASE("a refused address handle names the limit", "[devices][bad input]") {
    const Setting level = log_level("warn");
    if (!in_launch({"--max-ah", "1"})) return;
    Process first = other_host(), second = other_host();
    Node node;
    fi_addr_t address = node.insert(first.name()), refused = 0;
    const CapturedStderr captured;
    int error = 0;
    CHECK(fi_av_insert(node.av, second.name().bytes.data(), 1, &refused, FI_SYNC_ERR, &error) == 0);
    CHECK(refused == FI_ADDR_NOTAVAIL);
    CHECK(error == FI_ENOMEM);
    CHECK(logged(captured, "warn", "max_ah is 1"));
    OK(fi_av_remove(node.av, &address, 1, 0));
    CHECK_NOTHROW(second.connect(node));
}

TEST_CASE("a refused registration names the limit, and messages do without one", "[devices][bad input]") {
    const Setting level = log_level("warn");
    if (!in_launch({"--max-mr", "8"})) return;
    Pair pair(device_rma);
    const CapturedStderr captured;
    std::deque<Buffer> memories;
    std::deque<Handle<fid_mr>> regions;
    int result = 0;
    while (result == 0 && regions.size() <= 8) {
        result = fi_mr_reg(pair.a.domain, memories.emplace_back(medium).data(), medium, any_access, 0, 0, 0,
                           regions.emplace_back().out(), nullptr);
    }
    CHECK(result == -FI_ENOMEM);
    CHECK(logged(captured, "warn", "max_mr (8"));

    Buffer out = pattern(large), in(large);
    pair.a.send(out, pair.to_b);
    pair.b.receive(in);
    pair.a.done(&out);
    pair.b.done(&in);
    CHECK(in == out);
    regions.pop_front();
    CHECK_NOTHROW(Region(pair.a, in));
}
