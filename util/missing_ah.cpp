// Part of util/demo. With FI_SRD_STRICT_AH=1, a target refuses RMA from a peer that it has not inserted,
// as an EFA device does. This shows the refusal and its cure.
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace {

void require(bool holds, const std::string& otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
}

void check(ssize_t result, const std::string& call) {
    require(result >= 0, call + ": " + fi_strerror(static_cast<int>(-result)));
}

template <typename Object>
struct Owned {
    Object* object = nullptr;

    Owned() = default;
    Owned(const Owned&) = delete;
    ~Owned() {
        if (object != nullptr) fi_close(&object->fid);
    }
};

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

Info find_srd() {
    const Info hints(fi_allocinfo(), fi_freeinfo);
    hints->caps = FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->fabric_attr->prov_name = strdup("srd");
    fi_info* info = nullptr;
    check(fi_getinfo(FI_VERSION(1, 17), nullptr, nullptr, 0, hints.get(), &info), "fi_getinfo");
    return {info, fi_freeinfo};
}

// One side, which shares nothing with the other, as if it were on a host of its own.
class Node {
public:
    Node() {
        const Info info = find_srd();
        fi_av_attr av_attr{};
        fi_cq_attr cq_attr{.format = FI_CQ_FORMAT_CONTEXT};
        check(fi_fabric(info->fabric_attr, &fabric_.object, nullptr), "fi_fabric");
        check(fi_domain(fabric_.object, info.get(), &domain_.object, nullptr), "fi_domain");
        check(fi_av_open(domain_.object, &av_attr, &av_.object, nullptr), "fi_av_open");
        check(fi_cq_open(domain_.object, &cq_attr, &cq_.object, nullptr), "fi_cq_open");
        check(fi_mr_reg(domain_.object, memory_.data(), memory_.size(), FI_REMOTE_WRITE, 0, 1, 0, &mr_.object,
                        nullptr),
              "fi_mr_reg");
        check(fi_endpoint(domain_.object, info.get(), &ep_.object, nullptr), "fi_endpoint");
        check(fi_ep_bind(ep_.object, &av_.object->fid, 0), "fi_ep_bind");
        check(fi_ep_bind(ep_.object, &cq_.object->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
        check(fi_enable(ep_.object), "fi_enable");
    }

    const char* memory() const { return memory_.data(); }

    fi_addr_t insert(const Node& peer) {
        std::array<char, FI_NAME_MAX> name{};
        size_t length = name.size();
        check(fi_getname(&peer.ep_.object->fid, name.data(), &length), "fi_getname");
        fi_addr_t address = FI_ADDR_NOTAVAIL;
        require(fi_av_insert(av_.object, name.data(), 1, &address, 0, nullptr) == 1, "fi_av_insert failed");
        return address;
    }

    // Writes to the start of the target's memory, prints the outcome and returns its error number.
    int write(const Node& target, fi_addr_t address, std::string_view text) {
        const auto serving_target = [&](auto call) {
            ssize_t result = 0;
            while ((result = call()) == -FI_EAGAIN) fi_cq_read(target.cq_.object, nullptr, 0);
            return result;
        };
        const uint64_t key = fi_mr_key(target.mr_.object);
        check(serving_target([&] {
                  return fi_write(ep_.object, text.data(), text.size(), nullptr, address, 0, key, nullptr);
              }),
              "fi_write");

        fi_cq_entry entry{};
        const ssize_t result = serving_target([&] { return fi_cq_read(cq_.object, &entry, 1); });
        if (result == -FI_EAVAIL) return explain_error();
        check(result, "fi_cq_read");
        std::puts("  fi_write completed");
        return 0;
    }

private:
    int explain_error() {
        fi_cq_err_entry error{};
        check(fi_cq_readerr(cq_.object, &error, 0), "fi_cq_readerr");
        std::printf("  fi_write failed: %s, status %d\n", fi_strerror(error.err), error.prov_errno);
        std::printf("  fi_cq_strerror: %s\n",
                    fi_cq_strerror(cq_.object, error.prov_errno, error.err_data, nullptr, 0));
        return error.err;
    }

    std::array<char, 32> memory_{};
    Owned<fid_fabric> fabric_;
    Owned<fid_domain> domain_;
    Owned<fid_av> av_;
    Owned<fid_cq> cq_;
    Owned<fid_mr> mr_;
    Owned<fid_ep> ep_;
};

}  // namespace

int main() try {
    constexpr std::string_view text = "hello";
    Node initiator;
    Node target;

    std::puts("The initiator has inserted the target's address, but the target has not inserted its:");
    const fi_addr_t address = initiator.insert(target);
    require(initiator.write(target, address, text) == FI_ENOTCONN, "the write should have been refused");
    require(*target.memory() == '\0', "the refused write changed the target's memory");

    std::puts("The same write, after the target's fi_av_insert:");
    target.insert(initiator);
    require(initiator.write(target, address, text) == 0, "the write should have succeeded");
    require(target.memory() == text, "the write did not arrive");
    std::printf("  the target's memory holds \"%s\"\n", target.memory());
} catch (const std::exception& error) {
    std::fprintf(stderr, "missing-ah: %s\n", error.what());
    return 1;
}
