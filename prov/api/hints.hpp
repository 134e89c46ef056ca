// What we offer, narrowed to what a program asks for.
#pragma once

#include <rdma/fabric.h>

#include <cstdlib>
#include <cstring>
#include <memory>

namespace srd::api {

using InfoPointer = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

// For what an fi_info owns, which fi_freeinfo gives to free().
inline void* heap_copy(const void* source, std::size_t size) {
    void* copy = std::malloc(size);
    if (!copy) throw std::bad_alloc();
    return std::memcpy(copy, source, size);
}

// Every attribute but names and addresses. Throws FI_ENODATA, naming the first hint that cannot be met.
InfoPointer answer_hints(fi_ep_type type, const fi_info* hints, std::uint32_t api_version);

// For an fi_info that an endpoint is opened with. The program may have edited it, so it goes through the same
// checks. Throws FI_EINVAL.
InfoPointer validated(const fi_info& info, std::uint32_t api_version);

// The same for the attributes of a context, with all else as in `endpoint`. They are then filled in.
void settle_context(const fi_info& endpoint, fi_tx_attr& attributes);
void settle_context(const fi_info& endpoint, fi_rx_attr& attributes);

}  // namespace srd::api
