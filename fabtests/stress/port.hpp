// A rank's endpoint, with one region, and a handler for each operation under way.
#pragma once

#include <rdma/fi_endpoint.h>

#include <functional>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "board.hpp"

namespace stress {

void require(bool condition, const std::string& otherwise);

class Port {
public:
    using Handler = std::function<void(const fi_cq_err_entry&)>;
    static constexpr std::uint64_t key = 1;

    // Loads libfabric, so that forked ranks need not.
    static void preload();
    explicit Port(std::span<std::byte> region);
    Port(const Port&) = delete;
    ~Port();

    std::array<char, 64> name() const;
    fi_addr_t insert(const std::array<char, 64>& name);
    void remove(fi_addr_t address);

    // `call` posts one operation with the context that it is given, which is also returned.
    void* post(const std::function<ssize_t(fid_ep*, void*)>& call, Handler handler);
    void cancel(void* context);
    // Sleeps until some operations have ended or the time is up, and calls their handlers.
    void wait(Duration longest);

private:
    template <class Object, class Open>
    Object* open(const char* what, Open call);
    void handle(const fi_cq_err_entry& entry);

    std::vector<fid*> objects_;
    fid_av* av_;
    fid_cq* cq_;
    fid_ep* ep_;
    std::unordered_map<void*, Handler> handlers_;
    std::uintptr_t posted_ = 0;
};

}  // namespace stress
