// Only processes with the same job key can talk.
#include <cstring>

#include "harness/harness.hpp"

namespace behaviour {
namespace {

template <class Attributes>
void set_key(Attributes& attributes, const std::string& key) {
    free(attributes.auth_key);
    attributes.auth_key = key.empty() ? nullptr : reinterpret_cast<uint8_t*>(strdup(key.c_str()));
    attributes.auth_key_size = key.size();
}

// A node that reads FI_SRD_AUTH_KEY, and may then be given a key for its endpoint.
std::unique_ptr<Node> keyed_node(const char* setting, const std::string& endpoint_key = "") {
    const Setting key("FI_SRD_AUTH_KEY", setting);
    auto node = std::make_unique<Node>();
    set_key(*node->info->ep_attr, endpoint_key);
    if (!endpoint_key.empty()) std::swap(*node->ep.out(), *node->open_endpoint().out());
    return node;
}

TEST_CASE("a peer with a wrong or missing job key reads, writes and sends nothing") {
    const auto [ours, theirs] =
        GENERATE(table<const char*, const char*>({{"sesame", "barley"}, {"", "sesame"}, {"sesame", ""}}));
    const auto stranger = keyed_node(ours), target = keyed_node(theirs);
    Buffer memory(64), landing(8), result(64);
    std::memset(memory.data(), 7, memory.size());
    const Buffer before = memory;
    const Region region(*target, memory);
    target->insert(*stranger);
    target->receive(landing);
    const fi_addr_t peer = stranger->insert(*target);

    const Outcome refused{FI_EACCES, FI_SRD_STATUS_WRONG_JOB_KEY};
    CHECK(try_write(*stranger, region.at(peer), 64) == refused);
    const Buffer unread = result;
    stranger->read(result, region.at(peer));
    CHECK(stranger->result(&result) == refused);
    stranger->send(result, peer);
    const Completion failure = stranger->result(&result);
    CHECK(failure == refused);
    CHECK(failure.text.find("FI_SRD_AUTH_KEY") != std::string::npos);

    CHECK(memory == before);
    CHECK(result == unread);
    CHECK(target->quiet());
    CHECK(target->stat("wrong_job_keys") > 0);
    const auto member = keyed_node(theirs);
    CHECK(try_write(*member, region.at(member->insert(*target)), 64) == succeeded);
}

TEST_CASE("an endpoint's auth_key takes the place of the setting") {
    const auto by_setting = keyed_node("sesame"), by_attribute = keyed_node("barley", "sesame");
    CHECK(works(*by_setting, by_setting->insert(*by_attribute), *by_attribute));
}

TEST_CASE("a domain's auth_key passes through fi_getinfo to its endpoints") {
    const auto peer = keyed_node("sesame");
    const Setting other_key("FI_SRD_AUTH_KEY", "barley");
    Node node({.domain_key = "sesame"});
    CHECK(node.info->domain_attr->auth_key_size == 6);
    CHECK(works(node, node.insert(*peer), *peer));
}

TEST_CASE("a region is served only by endpoints that have its auth_key, or else its domain's") {
    Node owner({.domain_key = "sesame"});
    set_key(*owner.info->ep_attr, "barley");
    const Handle<fid_ep> other_endpoint = owner.open_endpoint();
    const auto first = keyed_node("sesame"), second = keyed_node("barley");
    const fi_addr_t by_first = first->insert(owner), by_second = second->insert(name_of(other_endpoint));

    Buffer memory(small);
    const Region of_domain(owner, memory);
    CHECK(try_write(*first, of_domain.at(by_first), small) == succeeded);
    CHECK(try_write(*second, of_domain.at(by_second), small) == access_refused);

    const iovec range = memory.whole();
    const fi_mr_attr attributes{.mr_iov = &range,
                                .iov_count = 1,
                                .access = any_access,
                                .requested_key = 1,
                                .auth_key_size = 6,
                                .auth_key = owner.info->ep_attr->auth_key};
    Handle<fid_mr> with_own_key;
    OK(fi_mr_regattr(owner.domain, &attributes, 0, with_own_key.out()));
    CHECK(try_write(*first, {by_first, 0, 1}, small) == access_refused);
    CHECK(try_write(*second, {by_second, 0, 1}, small) == succeeded);
}

TEST_CASE("an auth_key that is too long or absent is refused") {
    Node node;
    const Info hints = hints_for();
    set_key(*hints->ep_attr, std::string(1025, 'k'));
    CHECK_FALSE(query(hints));

    Handle<fid_ep> endpoint;
    node.info->ep_attr->auth_key_size = 8;
    CHECK(fi_endpoint(node.domain, node.info.get(), endpoint.out(), nullptr) == -FI_EINVAL);

    const fi_mr_attr attributes{.auth_key_size = 8};
    Handle<fid_mr> region;
    CHECK(fi_mr_regattr(node.domain, &attributes, 0, region.out()) == -FI_EINVAL);
}

}  // namespace
}  // namespace behaviour
