// One context's memory regions: their keys, and the memory that they lock.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <memory>
#include <vector>

#include "opening.hpp"
#include "protection_domain.hpp"

namespace efasim {

class Regions {
public:
    explicit Regions(Opening& opening) : opening_(opening) {}

    // Gives its key, which is also its handle. `locked` is what the whole process has locked so far.
    std::uint32_t add(const std::shared_ptr<EmulatedPd>& domain, const ib_uverbs_reg_mr& request,
                      std::optional<int> dma_buffer, std::size_t locked);
    void remove(std::uint32_t key);
    // Refuses a key that is not ours.
    EmulatedPd& domain_of(std::uint32_t key) const;

    std::size_t locked_bytes() const { return locked_bytes_; }
    void lose_pages_to_child();

private:
    Opening& opening_;
    std::unordered_map<std::uint32_t, std::shared_ptr<EmulatedPd>> domains_;  // by key
    std::vector<std::uint32_t> keys_to_reuse_;
    std::size_t locked_bytes_ = 0;
};

}  // namespace efasim
