// Address vectors that processes share by name.
#include <fstream>

#include "faults.hpp"

namespace {

// Other runs of the suite may be under way.
Options with_named_vector(uint64_t flags = 0) {
    static const std::string name = "vector of " + std::to_string(getpid());
    return {.caps = usual_caps | FI_SHARED_AV, .av_name = name.c_str(), .av_flags = flags};
}

int try_to_open(Node& node, fi_av_attr attributes) {
    Handle<fid_av> vector;
    return fi_av_open(node.domain, &attributes, vector.out(), nullptr);
}

bool has_made_a_segment(pid_t process) {
    std::ifstream list("/proc/sysvipc/shm");
    for (std::string line; std::getline(list, line);) {
        int creator = 0;
        if (sscanf(line.c_str(), "%*d %*d %*o %*u %d", &creator) == 1 && creator == process) return true;
    }
    return false;
}

}  // namespace

TEST_CASE("what one process inserts, another uses at the same address with no call of its own",
          "[named vectors]") {
    Process writer(with_named_vector());
    Node reader(with_named_vector(FI_READ)), first, second;
    const auto insert = [&](const Node& node) {
        return writer.run([name = node.name()](Child& child) { return child.node.insert(name); });
    };
    const fi_addr_t to_reader = second.insert(reader);
    CHECK(deliver(second, to_reader, reader).source == FI_ADDR_NOTAVAIL);
    CHECK((insert(first) == 0 && insert(second) == 1));
    CHECK(deliver(second, to_reader, reader).source == 1);
    CHECK(works(reader, reader.shared_addresses[1], second));
    CHECK(works(reader, 0, first));

    writer.run([](Child& child) {
        fi_addr_t address = 0;
        OK(fi_av_remove(child.node.av, &address, 1, 0));
    });
    CHECK(fi_inject(reader.ep, "x", 1, 0) == -FI_EINVAL);
    Node third;
    CHECK(insert(third) == 0);
    writer.kill();
    CHECK(works(reader, 0, third));
    Name found;
    OK(fi_av_lookup(reader.av, 0, found.bytes.data(), &found.size));
    CHECK(found == third.name());
}

TEST_CASE("processes that insert at once agree on the indices", "[named vectors]") {
    Process one(with_named_vector()), other(with_named_vector());
    Node node(with_named_vector());
    const auto insert_own = [](Child& child) { return child.node.insert(child.node); };
    one.start(insert_own);
    other.start(insert_own);
    const std::array addresses{node.insert(node), one.finish(), other.finish()};
    CHECK(addresses == std::array{node.insert(node), node.insert(one.name()), node.insert(other.name())});
    CHECK(addresses[0] + addresses[1] + addresses[2] == 3);
}

TEST_CASE("a named address vector goes with the last process that has it, however that ends",
          "[named vectors]") {
    const char* const name = with_named_vector().av_name;
    Process holder(with_named_vector());
    Node node;
    const pid_t creator = holder.pid();
    CHECK(try_to_open(node, {.name = name, .flags = FI_READ}) == 0);
    CHECK(has_made_a_segment(creator));
    holder.kill();
    CHECK(try_to_open(node, {.name = name, .flags = FI_READ}) == -FI_EINVAL);
    CHECK_FALSE(has_made_a_segment(creator));
}

TEST_CASE("a named address vector refuses other attributes, and writes where it is only read",
          "[named vectors][bad input]") {
    Node owner(with_named_vector()), reader(with_named_vector(FI_READ));
    const char* const name = owner.options.av_name;
    CHECK(try_to_open(owner, {.type = FI_AV_MAP, .name = name}) == -FI_EINVAL);
    CHECK(try_to_open(owner, {.rx_ctx_bits = 2, .name = name}) == -FI_EINVAL);
    CHECK(try_to_open(owner, {.flags = FI_READ}) == -FI_EINVAL);
    CHECK(try_to_open(owner, {.name = std::string(256, 'x').c_str()}) == -FI_EINVAL);
    fi_addr_t address = owner.insert(reader);
    CHECK(fi_av_insert(reader.av, owner.name().bytes.data(), 1, nullptr, 0, nullptr) == -FI_EACCES);
    CHECK(fi_av_remove(reader.av, &address, 1, 0) == -FI_EACCES);
}

TEST_CASE("another user does not find a named address vector", "[named vectors][bad input]") {
    if (!allowed([] { require_system(setuid(65534), "setuid"); }))
        SKIP_BECAUSE("only root can become another user");
    Process owner(with_named_vector()), stranger;
    const auto open = [](Child& child) {
        return -try_to_open(child.node, {.name = with_named_vector().av_name, .flags = FI_READ});
    };
    CHECK(stranger.run(open) == 0);
    stranger.run([](Child&) { require_system(seteuid(65534), "seteuid"); });
    CHECK(stranger.run(open) == FI_EINVAL);
}
