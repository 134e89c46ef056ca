// One of two processes for srd-stat to watch. They swap addresses through files, and end within two minutes.
// Usage: stat-job OUR_FILE THEIR_FILE ROLE
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <unistd.h>

#include <fstream>

#include "common/endpoint.hpp"
#include "common/use_libfabric.hpp"

namespace {

using tool::ToolEndpoint;

constexpr unsigned lifetime = 120;
constexpr std::uint64_t awaited_tag = 0x2a;
char buffer[1 << 20];

fi_addr_t meet(ToolEndpoint& endpoint, const char* ours, const char* theirs) {
    srd::Name address = endpoint.name();
    char* const bytes = reinterpret_cast<char*>(&address);
    std::ofstream(ours).write(bytes, sizeof address);
    while (!std::ifstream(theirs).read(bytes, sizeof address)) ::usleep(1000);
    return endpoint.insert(address);
}

void await(const ToolEndpoint& endpoint) {
    fi_cq_err_entry entry{};
    while (fi_cq_sread(endpoint.cq(), &entry, 1, nullptr, -1) == -FI_EAGAIN) continue;
}

void play(std::string_view role, const ToolEndpoint& endpoint, fi_addr_t peer) {
    const auto send = [&](std::size_t size, std::uint64_t tag) {
        ToolEndpoint::check(fi_tsend(endpoint.ep(), buffer, size, nullptr, peer, tag, nullptr), "fi_tsend");
    };
    const auto receive = [&] {
        ToolEndpoint::check(fi_trecv(endpoint.ep(), buffer, 1000, nullptr, peer, awaited_tag, 0, nullptr),
                            "fi_trecv");
    };
    while (role == "stream" || role == "drain") {
        role == "stream" ? send(1000, awaited_tag) : receive();
        await(endpoint);
    }
    if (role == "blunder") {
        send(100, awaited_tag + 1);
        await(endpoint);
        send(sizeof buffer, awaited_tag + 2);
        ToolEndpoint::check(fi_read(endpoint.ep(), buffer, 8, nullptr, peer, 0, /*key=*/1, nullptr),
                            "fi_read");
    } else {
        receive();
    }
    if (role == "fork" && ::fork() != 0) ::pause();
    ::alarm(lifetime);
    std::cout << ::getpid() << std::endl;
    for (fi_cq_entry entry; role == "spin";) fi_cq_read(endpoint.cq(), &entry, 1);
    if (role == "block") await(endpoint);
    ::pause();
}

}  // namespace

int main(int argc, char** argv) {
    return tool::run_program("stat-job", [&] {
        if (argc != 4) throw tool::ExitError(tool::Exit::usage, "usage: stat-job OUR_FILE THEIR_FILE ROLE");
        tool::use_libfabric();
        ::alarm(lifetime);
        ToolEndpoint endpoint;
        play(argv[3], endpoint, meet(endpoint, argv[1], argv[2]));
    });
}
