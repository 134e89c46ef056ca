// Plays NCCL's part for a network plugin. Two of these send each other 1 byte to 64 MiB and check every byte.
// Usage: nccl-driver PLUGIN DIRECTORY 0|1      the two ranks meet through files in DIRECTORY
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <filesystem>
#include <fstream>
#include <thread>

#include "buffer.hpp"
#include "net_plugin.hpp"

namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest = std::size_t{64} << 20;
constexpr std::size_t most_in_flight = 8;
constexpr std::size_t guard = 64;  // bytes after each message that must stay as they were
constexpr int tag = 1;

[[gnu::format(printf, 5, 6)]] void print_log(int level, unsigned long, const char*, int, const char* format,
                                             ...) {
    if (level != nccl::log_warning && level != nccl::log_info) return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    std::fprintf(stderr, "%s\n", line);
}

nccl::Handle swap_handles(const nccl::Handle& ours, const fs::path& directory, int rank) {
    fs::path draft = directory / ("draft" + std::to_string(rank));
    std::ofstream(draft).write(ours.data(), sizeof ours);
    fs::rename(draft, directory / std::to_string(rank));

    nccl::Handle theirs{};
    while (!std::ifstream(directory / std::to_string(1 - rank)).read(theirs.data(), sizeof theirs))
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return theirs;
}

// One direction of the traffic.
struct Side {
    void* connection = nullptr;
    const Buffer* buffer = nullptr;
    void* region = nullptr;
};

class Driver {
public:
    Driver(const nccl::Plugin& plugin, const fs::path& directory, int rank) : plugin_(plugin), rank_(rank) {
        nccl::Config config;
        int devices = 0;
        CALL(plugin_.init(&context_, 0, &config, print_log, nullptr));
        CALL(plugin_.devices(&devices));
        require(devices > 0, "the plugin has a device");

        nccl::Handle handle{};
        CALL(plugin_.listen(context_, 0, handle.data(), &listener_));
        handle = swap_handles(handle, directory, rank);
        while (!out_.connection || !in_.connection) {
            void* offload = nullptr;
            if (!out_.connection)
                CALL(plugin_.connect(context_, 0, handle.data(), &out_.connection, &offload));
            if (!in_.connection) CALL(plugin_.accept(listener_, &in_.connection, &offload));
            std::this_thread::yield();
        }
    }

    ~Driver() {
        CALL(plugin_.close_sender(out_.connection));
        CALL(plugin_.close_receiver(in_.connection));
        CALL(plugin_.close_listener(listener_));
        CALL(plugin_.finalize(context_));
    }

    void run(Memory memory) {
        Buffer source(memory, largest + guard), target(memory, largest + guard);
        out_.buffer = &source;
        in_.buffer = &target;
        int type = memory == Memory::host ? nccl::host_pointer : nccl::cuda_pointer;
        for (Side* side : {&out_, &in_})
            CALL(plugin_.register_memory(side->connection, side->buffer->data(), side->buffer->size(), type,
                                         &side->region));
        for (std::size_t size = 1; size <= largest; size *= 2) {
            exchange(size);
            if (size > 1 && size < largest) exchange(size + 1);
        }
        for (Side* side : {&out_, &in_}) CALL(plugin_.deregister_memory(side->connection, side->region));
        std::fprintf(stderr, "rank %d: 1 to %zu bytes arrived intact in %s memory\n", rank_, largest,
                     name_of(memory));
    }

private:
    // Several messages each way at once, as far as they are small.
    void exchange(std::size_t size) {
        std::size_t count = std::clamp<std::size_t>(largest / 16 / size, 1, most_in_flight);
        std::size_t stride = size + guard;
        auto message = [&](int from, std::size_t i) { return pattern(size, (size * 2 + from) * count + i); };
        const std::vector<char> untouched(guard, 'g');
        for (std::size_t i = 0; i < count; ++i) {
            out_.buffer->write(message(rank_, i), i * stride);
            in_.buffer->write(untouched, i * stride + size);
        }

        std::vector<void*> requests;
        for (std::size_t sent = 0, posted = 0; sent < count || posted < count || !requests.empty();) {
            if (posted < count) posted += started(receive(posted * stride, stride), requests);
            if (sent < count) sent += started(send(sent * stride, size), requests);
            std::erase_if(requests, [&](void* request) { return finished(request, size); });
            std::this_thread::yield();
        }

        for (std::size_t i = 0; i < count; ++i) {
            std::string what = "a message of " + std::to_string(size) + " bytes";
            require(in_.buffer->holds(message(1 - rank_, i), i * stride), what + " is intact");
            require(in_.buffer->holds(untouched, i * stride + size), what + " changes nothing after it");
        }
    }

    static bool started(void* request, std::vector<void*>& requests) {
        if (request) requests.push_back(request);
        return request != nullptr;
    }

    void* send(std::size_t offset, std::size_t size) {
        void* request = nullptr;
        CALL(plugin_.send(out_.connection, out_.buffer->data() + offset, size, tag, out_.region, nullptr,
                          &request));
        return request;
    }

    void* receive(std::size_t offset, std::size_t room) {
        void *request = nullptr, *data = in_.buffer->data() + offset;
        int wanted = tag;
        CALL(plugin_.receive(in_.connection, 1, &data, &room, &wanted, &in_.region, nullptr, &request));
        return request;
    }

    bool finished(void* request, std::size_t size) {
        int done = 0, moved = 0;
        CALL(plugin_.test(request, &done, &moved));
        require(!done || static_cast<std::size_t>(moved) == size, "a request reports its message's size");
        return done != 0;
    }

    const nccl::Plugin& plugin_;
    int rank_;
    void* context_ = nullptr;
    void* listener_ = nullptr;
    Side out_, in_;
};

}  // namespace

int main(int argc, char** argv) {
    if (argc != 4) {
        std::fputs("Usage: nccl-driver PLUGIN DIRECTORY 0|1\n", stderr);
        return 2;
    }
    void* library = dlopen(argv[1], RTLD_NOW);
    void* plugin = library ? dlsym(library, nccl::plugin_symbol) : nullptr;
    if (!plugin) require(false, dlerror());

    enter_cuda();
    Driver driver(*static_cast<const nccl::Plugin*>(plugin), argv[2], argv[3] == std::string("1"));
    driver.run(Memory::host);
    driver.run(Memory::cuda);
}
