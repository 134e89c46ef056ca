#include "device/efa/protection_domain.hpp"

#include <sys/resource.h>

#include "base/log.hpp"
#include "base/random.hpp"
#include "memory/regions.hpp"

namespace srd::efa {
namespace {

std::string locked_memory_limit() {
    rlimit limit{};
    ::getrlimit(RLIMIT_MEMLOCK, &limit);
    return limit.rlim_cur == RLIM_INFINITY ? "unlimited" : concat(limit.rlim_cur / KiB, " KiB");
}

// The first of `count` steps of the device's address space, which come again only after 2^28 have been taken.
// Pairs come from the lower half, scrambled so that keys are not evenly spaced, and longer runs from the
// upper.
std::uint64_t take_steps(std::uint64_t count) {
    constexpr std::uint64_t period = 1 << 28;
    static std::atomic<std::uint64_t> pairs = unguessable<std::uint32_t>(), others = pairs.load();
    if (count > 2) return 2 * period + others.fetch_add(count, std::memory_order_relaxed) % period;
    std::uint64_t pair = pairs.fetch_add(1, std::memory_order_relaxed);
    for (const std::uint64_t odd : {0x9e3779b1U, 0x85ebca6bU}) {  // each line is one to one
        pair = pair * odd % period;
        pair ^= pair >> 14;
    }
    return 2 * pair;
}

// The device soon gives a key out again, but it also checks addresses, and those we may choose. So each
// registration that peers can reach lies where no other has.
Registration place(MutableBytes memory, Rights rights) {
    if (!rights.remote_read && !rights.remote_write) return {memory};
    constexpr std::uint64_t step = DeviceKey::displacement_step;
    const auto start = reinterpret_cast<std::uint64_t>(memory.data());
    const std::uint64_t first = take_steps((start % step + memory.size()) / step + 1);
    return {
        .memory = memory, .displacement = (first - start / step) * step, .remote_read = rights.remote_read};
}

SharedRegistration share(Owned<ibv_mr> region, Registration placed) {
    struct Pinned : Registration {
        Owned<ibv_mr> region;
    };
    placed.local_key = region->lkey;
    placed.remote_key = region->rkey;
    return std::make_shared<Pinned>(Pinned{placed, std::move(region)});
}

}  // namespace

ProtectionDomain::ProtectionDomain(ibv_context& context, const DeviceInfo& info)
    : info_(info), domain_(Verbs::get().alloc_pd(&context)) {
    if (!domain_)
        refuse_creation(errno, "a protection domain",
                        "its limit is max_pd in ibv_devinfo -v; open fewer domains");
}

// The device refuses a right that it has no operation for, and then sends do that job.
int ProtectionDomain::access_for(Rights rights) const {
    const bool remote_write = rights.remote_write && info_.rdma_write;
    return (rights.local_write || remote_write ? IBV_ACCESS_LOCAL_WRITE : 0) |
           (remote_write ? IBV_ACCESS_REMOTE_WRITE : 0) |
           (rights.remote_read && info_.rdma_read ? IBV_ACCESS_REMOTE_READ : 0);
}

SharedRegistration ProtectionDomain::register_dma_buffer(MutableBytes memory, DmaBuffer buffer,
                                                         Rights rights) {
    const Registration placed = place(memory, rights);
    Owned<ibv_mr> region(Verbs::get().reg_dmabuf_mr(get(), buffer.offset, memory.size(),
                                                    placed.device_address(memory.data()), buffer.descriptor,
                                                    access_for(rights)));
    if (region) return share(std::move(region), placed);
    log::info("the EFA device took no dma-buf (errno ", errno, "), so that memory will be copied");
    return nullptr;
}

SharedRegistration ProtectionDomain::register_memory(MutableBytes memory, Rights rights) {
    const Registration placed = place(memory, rights);
    Owned<ibv_mr> region(uncancelled(Verbs::get().reg_mr, get(), memory.data(), memory.size(),
                                     placed.device_address(memory.data()), access_for(rights)));
    if (const int error = errno; !region) {
        refuse_creation(error, "a registration",
                        concat("the ", memory.size(),
                               " bytes must be mapped, not from a file on a disk, and fit within max_mr (",
                               info_.max_regions, " regions) and locked memory (", locked_memory_limit(),
                               "); close regions or raise ulimit -l"));
    }
    return share(std::move(region), placed);
}

AddressHandle::AddressHandle(ProtectionDomain& domain, const Gid& gid) : domain_(domain), gid_(gid) {
    ibv_ah_attr attributes{
        .grh = {.dgid = std::bit_cast<ibv_gid>(gid)}, .is_global = 1, .port_num = port_number};
    handle_.reset(uncancelled(Verbs::get().create_ah, domain.get(), &attributes));
    if (const int error = errno; !handle_) {
        refuse_creation(error, "an address handle",
                        error == ENOMEM
                            ? concat("max_ah is ", domain.info_.max_address_handles,
                                     "; remove peers that are done with from address vectors")
                            : concat(to_string(gid), " must be an EFA device in this availability zone"));
    }
    efadv_ah_attr details{};
    Verbs::get().efa_query_ah(get(), &details, sizeof details);
    number_ = details.ahn;
}

// Another thread may have made the GID's next handle already. The device gave that the same number.
AddressHandle::~AddressHandle() {
    const std::lock_guard guard(domain_.mutex_);
    const auto entry = domain_.handles_.find(gid_);
    if (entry == domain_.handles_.end() || !entry->second.expired()) return;
    domain_.handles_.erase(entry);
    domain_.gids_.erase(number_);
}

std::shared_ptr<const AddressHandle> ProtectionDomain::address_handle(const Gid& gid) {
    std::shared_ptr<const AddressHandle> handle;  // first, since its destructor takes the lock
    const std::lock_guard guard(mutex_);
    if (const auto known = handles_.find(gid); known != handles_.end()) handle = known->second.lock();
    if (handle) return handle;
    handle = std::make_shared<AddressHandle>(*this, gid);
    handles_[gid] = handle;
    gids_[handle->number()] = gid;
    return handle;
}

std::optional<Gid> ProtectionDomain::gid_of(std::uint16_t handle_number) const {
    const std::lock_guard guard(mutex_);
    const auto found = gids_.find(handle_number);
    return found == gids_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace srd::efa
