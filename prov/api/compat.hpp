// What libfabric added after 1.17, so that one binary serves every version.
// With newer headers, each declaration is checked against the real one.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace srd::compat {

// The core sets this fi_getinfo flag when a utility provider looks for something to stack on.
inline constexpr std::uint64_t core_provider_only = 1ULL << 59;

// Deprecated in 2.x, where naming them is a warning.
inline constexpr int mr_basic = 1 << 0;
inline constexpr int mr_scalable = 1 << 1;

inline constexpr std::uint64_t mr_dmabuf = 1ULL << 40;
inline constexpr std::uint64_t tagged_directed_recv = 1ULL << 45;
inline constexpr std::uint64_t exact_directed_recv = 1ULL << 48;
inline constexpr std::uint32_t sockaddr_ip = 17;
inline constexpr int progress_control_unified = 3;

enum Option {
    cuda_api_permitted = 10,
    shared_memory_permitted,
    max_msg_size,
    max_tagged_size,
    max_rma_size,
    max_atomic_size,
    inject_msg_size,
    inject_tagged_size,
    inject_rma_size,
    inject_atomic_size,
};

// From rdma/fi_ext.h, where they are meant for upstream's efa provider.
enum EfaOption {
    efa_emulated_read = -(0xefa << 16) + 1,
    efa_emulated_write,
    efa_emulated_atomics,
    efa_sends_in_order_128 = efa_emulated_read + 4,
    efa_writes_in_order_128,
};

struct MrDmabuf {
    int fd;
    std::uint64_t offset;
    std::size_t len;
    void* base_addr;
};

struct AvOps {
    std::size_t size;
    decltype(fi_ops_av::insert) insert;
    decltype(fi_ops_av::insertsvc) insertsvc;
    decltype(fi_ops_av::insertsym) insertsym;
    decltype(fi_ops_av::remove) remove;
    decltype(fi_ops_av::lookup) lookup;
    decltype(fi_ops_av::straddr) straddr;
    decltype(fi_ops_av::av_set) av_set;
    int (*insert_auth_key)(fid_av*, const void*, std::size_t, fi_addr_t*, std::uint64_t);
    int (*lookup_auth_key)(fid_av*, fi_addr_t, void*, std::size_t*);
    int (*set_user_id)(fid_av*, fi_addr_t, fi_addr_t, std::uint64_t);
};

// Fields at the end of structures: the version that added each, and its offset.
struct AddedField {
    std::uint32_t since;
    std::size_t offset;

    template <class Value>
    void set(void* structure, std::uint32_t version, const Value& value) const {
        if (version >= since) std::memcpy(static_cast<char*>(structure) + offset, &value, sizeof value);
    }
    template <class Value>
    Value get(const void* structure, std::uint32_t version) const {
        Value value{};
        // NOLINTNEXTLINE(bugprone-sizeof-expression): a field may be a pointer
        if (version >= since) std::memcpy(&value, static_cast<const char*>(structure) + offset, sizeof value);
        return value;
    }
};

inline constexpr AddedField cq_error_src_addr{FI_VERSION(1, 20), 80};
inline constexpr AddedField mr_base_mr{FI_VERSION(2, 0), 96};
inline constexpr AddedField domain_max_ep_auth_key{FI_VERSION(1, 20), 192};
inline constexpr AddedField domain_max_group_id{FI_VERSION(2, 0), 200};
inline constexpr AddedField domain_max_cntr_value{FI_VERSION(2, 5), 208};
inline constexpr AddedField domain_max_err_cntr_value{FI_VERSION(2, 5), 216};

#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(2, 5)
static_assert(mr_dmabuf == FI_MR_DMABUF && sockaddr_ip == FI_SOCKADDR_IP);
static_assert(tagged_directed_recv == FI_TAGGED_DIRECTED_RECV &&
              exact_directed_recv == FI_EXACT_DIRECTED_RECV);
static_assert(progress_control_unified == FI_PROGRESS_CONTROL_UNIFIED);
static_assert(int{cuda_api_permitted} == FI_OPT_CUDA_API_PERMITTED);
static_assert(int{shared_memory_permitted} == FI_OPT_SHARED_MEMORY_PERMITTED);
static_assert(int{max_msg_size} == FI_OPT_MAX_MSG_SIZE &&
              int{inject_atomic_size} == FI_OPT_INJECT_ATOMIC_SIZE);
static_assert(sizeof(MrDmabuf) == sizeof(fi_mr_dmabuf) &&
              offsetof(MrDmabuf, len) == offsetof(fi_mr_dmabuf, len));
static_assert(offsetof(AvOps, set_user_id) == offsetof(fi_ops_av, set_user_id));
static_assert(cq_error_src_addr.offset == offsetof(fi_cq_err_entry, src_addr));
static_assert(mr_base_mr.offset == offsetof(fi_mr_attr, base_mr));
static_assert(domain_max_ep_auth_key.offset == offsetof(fi_domain_attr, max_ep_auth_key));
static_assert(domain_max_group_id.offset == offsetof(fi_domain_attr, max_group_id));
static_assert(domain_max_cntr_value.offset == offsetof(fi_domain_attr, max_cntr_value));
static_assert(domain_max_err_cntr_value.offset == offsetof(fi_domain_attr, max_err_cntr_value));
#endif

}  // namespace srd::compat
