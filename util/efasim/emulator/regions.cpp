#include "regions.hpp"

#include <infiniband/verbs.h>

#include "base/random.hpp"
#include "privileges.hpp"
#include "report.hpp"
#include "wire/loan.hpp"

namespace efasim {
namespace {

using srd::refuse;

unsigned supported_access() {
    const unsigned generation = Config::current().generation;
    return IBV_ACCESS_LOCAL_WRITE | (generation >= rdma_read ? IBV_ACCESS_REMOTE_READ : 0) |
           (generation >= rdma_write ? IBV_ACCESS_REMOTE_WRITE : 0);
}

// A counter, scrambled one to one, so that a good key's neighbour is all but sure to fail.
std::uint32_t next_key() {
    static std::atomic<std::uint32_t> counter = srd::unguessable<std::uint32_t>();
    std::uint32_t key = ++counter;
    for (const std::uint32_t odd : {0x9e3779U, 0x85ebcbU}) {
        key = key * odd & local_key_mask;
        key ^= key >> 12;
    }
    return key;
}

void check_locking(std::size_t bytes) {
    const std::uint64_t limit = lockable_bytes();
    if (bytes <= limit) return;
    if (!Config::current().max_locked)
        advise(Advice::locked_memory, "ibv_reg_mr has met ulimit -l, which is ", limit / srd::KiB,
               " KiB. Raise it, or give efasim --max-locked unlimited");
    refuse(ENOMEM, "only ", limit, " bytes may be locked");
}

}  // namespace

std::uint32_t Regions::add(const std::shared_ptr<EmulatedPd>& domain, const ib_uverbs_reg_mr& request,
                           std::optional<int> dma_buffer, std::size_t locked) {
    const unsigned access = request.access_flags & (IBV_ACCESS_OPTIONAL_FIRST - 1);
    const bool writable = access & IBV_ACCESS_LOCAL_WRITE;
    if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) && !writable)
        refuse(EINVAL, "remote write access needs local write access");
    if (access & ~supported_access())
        refuse(EOPNOTSUPP, "this generation lacks access flags ", access & ~supported_access());
    if (request.length == 0 || request.length > limits::region_size ||
        !srd::fits_within(request.start, request.length, UINT64_MAX) ||
        (request.start - request.hca_va) % MappedRing::page_size() != 0)
        refuse(EINVAL, "a region cannot have that address and length");
    PinnedMemory memory = dma_buffer ? PinnedMemory::of_dma_buffer(*dma_buffer, request.start, request.length)
                                     : PinnedMemory::of_program(request.start, request.length, writable);
    if (memory.locked_size() > 0) check_locking(locked + memory.locked_size());
    opening_.take(Resource::regions, Config::current().max_mr, "memory regions");
    opening_.count(Count::registrations);
    locked_bytes_ += memory.locked_size();

    // A key has only 24 bits, and comes again as soon as it can.
    std::uint32_t key = 0;
    if (!keys_to_reuse_.empty()) {
        key = keys_to_reuse_.back();
        keys_to_reuse_.pop_back();
    }
    while (key == 0 || domains_.contains(key)) key = next_key();
    domains_[key] = domain;
    domain->regions.try_emplace(key, std::move(memory), request.hca_va, access);
    return key;
}

EmulatedPd& Regions::domain_of(std::uint32_t key) const {
    const auto found = domains_.find(key);
    if (found == domains_.end()) refuse(EINVAL, "there is no region with handle ", key);
    return *found->second;
}

void Regions::remove(std::uint32_t key) {
    EmulatedPd& domain = domain_of(key);
    Loan::recall(key);
    locked_bytes_ -= domain.regions.extract(key).mapped().memory.locked_size();
    domains_.erase(key);
    keys_to_reuse_.push_back(key);
    opening_.give_back(Resource::regions);
}

void Regions::lose_pages_to_child() {
    for (const auto& [key, domain] : domains_) domain->regions.at(key).memory.lose_pages_to_child();
}

}  // namespace efasim
