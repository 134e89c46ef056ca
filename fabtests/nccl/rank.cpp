#include "rank.hpp"

#include <rdma/fi_cm.h>

#include <algorithm>

namespace {

// Newer than the oldest headers that we build with.
constexpr int option_cuda_api_permitted = 10;
constexpr int option_shared_memory_permitted = 11;
constexpr int option_inject_rma_size = 18;

bool is_on_efa() {
    const char* device = std::getenv("FI_SRD_DEVICE");
    return device && device == std::string("efa");
}

fi_info* find_provider(Protocol protocol) {
    fi_info* hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA | FI_HMEM | FI_LOCAL_COMM | FI_REMOTE_COMM;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_key_size = 2;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_HMEM | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    if (protocol == Protocol::sendrecv) {
        hints->caps |= FI_TAGGED | FI_READ;
        hints->domain_attr->threading = FI_THREAD_SAFE;
        hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    } else {
        hints->domain_attr->threading = FI_THREAD_COMPLETION;
        hints->domain_attr->cq_data_size = 4;
    }
    fi_info* info = nullptr;
    CALL(fi_getinfo(std::min<std::uint32_t>(fi_version(), FI_VERSION(1, 18)), nullptr, nullptr, 0, hints,
                    &info));
    fi_freeinfo(hints);
    return info;
}

void check_offer(const fi_info& info, Protocol protocol) {
    require(info.fabric_attr->prov_name == std::string("srd"), "srd itself is listed first");
    require(!info.next, "one device is listed once, since each entry counts as a NIC");
    require(info.caps & FI_HMEM, "FI_HMEM is granted");
    require(!(info.domain_attr->mr_mode & FI_MR_ENDPOINT), "a registration serves every endpoint");
    require(info.nic && info.nic->device_attr && info.nic->bus_attr && info.nic->link_attr,
            "nic has all three blocks");
    if (is_on_efa()) require(info.nic->bus_attr->bus_type == FI_BUS_PCI, "an EFA device has a PCI address");
    if (protocol == Protocol::sendrecv)
        require(info.ep_attr->mem_tag_format >> 32 != 0, "tags have more than 32 bits");
    else
        require(info.domain_attr->cq_data_size >= 4, "CQ data has 4 bytes");
}

}  // namespace

fi_addr_t Endpoint::insert(const Name& peer) const {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    require(fi_av_insert(av, peer.data(), 1, &address, 0, nullptr) == 1, "inserting an address");
    return address;
}

Rank::Rank(Protocol protocol, bool allow_shared_memory)
    : allow_shared_memory_(allow_shared_memory), info_(find_provider(protocol)) {
    check_offer(*info_, protocol);
    CALL(fi_fabric(info_->fabric_attr, &fabric_, nullptr));
    CALL(fi_domain(fabric_, info_, &domain_, nullptr));
    fi_cq_attr attributes{.size = 12288,
                          .format = protocol == Protocol::rdma ? FI_CQ_FORMAT_DATA : FI_CQ_FORMAT_TAGGED};
    CALL(fi_cq_open(domain_, &attributes, &cq_, nullptr));
    opened_ = {&fabric_->fid, &domain_->fid, &cq_->fid};
}

Rank::~Rank() {
    require(arrivals_.empty(), "only writes with CQ data are reported to their target");
    for (; !opened_.empty(); opened_.pop_back()) CALL(fi_close(opened_.back()));
    fi_freeinfo(info_);
}

void Rank::set_options(fid_ep* ep) const {
    const bool no = false;
    if (!allow_shared_memory_)
        CALL(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option_shared_memory_permitted, &no, sizeof no));
    // Success promises NCCL that its GPU buffers are never copied with CUDA calls.
    require(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option_cuda_api_permitted, &no, sizeof no) ==
                (is_on_efa() ? 0 : -FI_EOPNOTSUPP),
            "srd needs CUDA calls, except on EFA");
}

Endpoint Rank::open_endpoint(std::uint32_t traffic_class) {
    Endpoint endpoint;
    fi_av_attr attributes{};
    CALL(fi_av_open(domain_, &attributes, &endpoint.av, nullptr));
    fi_info* info = fi_dupinfo(info_);
    info->tx_attr->tclass = traffic_class;
    CALL(fi_endpoint(domain_, info, &endpoint.ep, nullptr));
    fi_freeinfo(info);
    opened_.insert(opened_.end(), {&endpoint.av->fid, &endpoint.ep->fid});

    CALL(fi_ep_bind(endpoint.ep, &cq_->fid, FI_TRANSMIT | FI_RECV));
    CALL(fi_ep_bind(endpoint.ep, &endpoint.av->fid, 0));
    set_options(endpoint.ep);
    CALL(fi_enable(endpoint.ep));

    std::size_t inject_size = 0, length = sizeof inject_size;
    CALL(fi_getopt(&endpoint.ep->fid, FI_OPT_ENDPOINT, option_inject_rma_size, &inject_size, &length));
    require(inject_size >= sizeof(std::uint64_t), "a word can be written inline");
    length = endpoint.name.size();
    CALL(fi_getname(&endpoint.ep->fid, endpoint.name.data(), &length));
    return endpoint;
}

Region Rank::enrol(const Buffer& buffer) {
    iovec range{buffer.data(), buffer.size()};
    fi_mr_attr attributes{};
    attributes.mr_iov = &range;
    attributes.iov_count = 1;
    attributes.access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    attributes.requested_key = next_key_++;
    attributes.iface = buffer.memory() == Memory::cuda ? FI_HMEM_CUDA : FI_HMEM_SYSTEM;
    fid_mr* mr = nullptr;
    CALL(fi_mr_regattr(domain_, &attributes, 0, &mr));
    opened_.push_back(&mr->fid);
    bool virtual_addresses = info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    return {fi_mr_desc(mr), fi_mr_key(mr),
            virtual_addresses ? reinterpret_cast<std::uint64_t>(buffer.data()) : 0};
}

void Rank::progress() {
    fi_cq_tagged_entry entry{};  // an entry of the data format is its first part
    ssize_t result = fi_cq_read(cq_, &entry, 1);
    if (result == -FI_EAGAIN) return;
    if (result == -FI_EAVAIL) {
        fi_cq_err_entry error{};
        fi_cq_readerr(cq_, &error, 0);
        require(false, std::string("an operation ended with: ") + fi_strerror(error.err));
    }
    require(result == 1, "reading the completion queue");
    if (entry.flags & FI_REMOTE_WRITE) {
        arrivals_.push_back(entry);
    } else {
        auto* operation = static_cast<Operation*>(entry.op_context);
        operation->entry = entry;
        operation->done = true;
    }
}

fi_cq_tagged_entry Rank::next_arrival() {
    until([&] { return !arrivals_.empty(); });
    fi_cq_tagged_entry entry = arrivals_.front();
    arrivals_.pop_front();
    return entry;
}
