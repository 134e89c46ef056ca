// Plays NCCL's part for a network plugin. Two of these send each other 1 byte to 64 MiB on each of its
// devices, check every byte, and print what that cost. Usage: nccl-driver PLUGIN DIRECTORY 0|1 host|cuda...
// the two ranks meet through files in DIRECTORY
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <filesystem>
#include <fstream>
#include <thread>

#include "buffer.hpp"
#include "costs.hpp"
#include "net_plugin.hpp"

namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest = std::size_t{64} << 20;
constexpr std::size_t most_in_flight = 8;
constexpr std::size_t guard = 64;  // bytes after each message that must stay as they were
constexpr int tag = 1;
// Costs are summed up to each of these sizes.
constexpr std::size_t size_classes[] = {8 << 10, 64 << 10, 1 << 20, largest};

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
    fs::create_directories(directory);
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

// The connections with the other rank on one of the plugin's devices.
class Driver {
public:
    Driver(const nccl::Plugin& plugin, void* context, int device, const fs::path& directory, int rank)
        : plugin_(plugin), rank_(rank) {
        CALL(plugin_.get_properties(device, &properties_));
        std::fprintf(stderr, "rank %d: device %s %s GPUDirect\n", rank, properties_.name,
                     takes(nccl::cuda_pointer) ? "has" : "lacks");

        nccl::Handle handle{};
        CALL(plugin_.listen(context, device, handle.data(), &listener_));
        handle = swap_handles(handle, directory / std::to_string(device), rank);
        while (!out_.connection || !in_.connection) {
            void* offload = nullptr;
            if (!out_.connection)
                CALL(plugin_.connect(context, device, handle.data(), &out_.connection, &offload));
            if (!in_.connection) CALL(plugin_.accept(listener_, &in_.connection, &offload));
            std::this_thread::yield();
        }
    }

    ~Driver() {
        CALL(plugin_.close_sender(out_.connection));
        CALL(plugin_.close_receiver(in_.connection));
        CALL(plugin_.close_listener(listener_));
    }

    void run(Memory memory) {
        Buffer source(memory, largest + guard), target(memory, largest + guard);
        out_.buffer = &source;
        in_.buffer = &target;
        // NCCL uses a dma-buf where it can. One side does not, so that both ways are tried.
        enrol(out_, false);
        enrol(in_, memory == Memory::cuda && takes(nccl::dma_buf_pointer));
        std::size_t size = 1;
        for (const std::size_t limit : size_classes) {
            costs_ = {};
            for (; size <= limit; size *= 2) {
                if (size > 4) exchange(size / 2 + 1);
                exchange(size);
            }
            std::fprintf(stderr, "costs: memory=%s up_to=%zu%s\n", name_of(memory), limit,
                         costs_.text().c_str());
        }
        for (Side* side : {&out_, &in_}) CALL(plugin_.deregister_memory(side->connection, side->region));
        std::fprintf(stderr, "rank %d: 1 to %zu bytes arrived intact in %s memory\n", rank_, largest,
                     name_of(memory));
    }

private:
    bool takes(int pointer_kind) const { return properties_.pointer_kinds & pointer_kind; }

    void enrol(Side& side, bool as_dma_buf) {
        const Buffer& buffer = *side.buffer;
        Costs::mark_buffer(buffer.data(), buffer.size());
        const int type = buffer.memory() == Memory::host ? nccl::host_pointer : nccl::cuda_pointer;
        if (!as_dma_buf)
            return CALL(
                plugin_.register_memory(side.connection, buffer.data(), buffer.size(), type, &side.region));
        int descriptor = -1;
        CALL(cuMemGetHandleForAddressRange(&descriptor, reinterpret_cast<CUdeviceptr>(buffer.data()),
                                           buffer.size(), 1, 0));
        CALL(plugin_.register_dma_buf(side.connection, buffer.data(), buffer.size(), type, 0, descriptor,
                                      &side.region));
        close(descriptor);
    }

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

        const Costs before = Costs::so_far();
        std::vector<void*> requests;
        for (std::size_t sent = 0, posted = 0; sent < count || posted < count || !requests.empty();) {
            if (posted < count) posted += started(receive(posted * stride, stride), requests);
            if (sent < count) sent += started(send(sent * stride, size), requests);
            std::erase_if(requests, [&](void* request) { return finished(request, size); });
            std::this_thread::yield();
        }
        if (in_.buffer->memory() == Memory::cuda) flush(size);
        costs_.add_since(before);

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

    // As NCCL does before a kernel reads what has come.
    void flush(std::size_t size) {
        void *request = nullptr, *data = in_.buffer->data();
        int length = static_cast<int>(size);
        CALL(plugin_.flush(in_.connection, 1, &data, &length, &in_.region, &request));
        for (int done = 0; request && !done; std::this_thread::yield())
            CALL(plugin_.test(request, &done, nullptr));
    }

    bool finished(void* request, std::size_t size) {
        int done = 0, moved = 0;
        CALL(plugin_.test(request, &done, &moved));
        require(!done || static_cast<std::size_t>(moved) == size, "a request reports its message's size");
        return done != 0;
    }

    const nccl::Plugin& plugin_;
    int rank_;
    nccl::Properties properties_{};
    void* listener_ = nullptr;
    Side out_, in_;
    Costs costs_;
};

}  // namespace

int main(int argc, char** argv) {
    if (argc < 5) {
        std::fputs("Usage: nccl-driver PLUGIN DIRECTORY 0|1 host|cuda...\n", stderr);
        return 2;
    }
    void* library = dlopen(argv[1], RTLD_NOW);
    void* symbol = library ? dlsym(library, nccl::plugin_symbol) : nullptr;
    if (!symbol) require(false, dlerror());
    const auto& plugin = *static_cast<const nccl::Plugin*>(symbol);

    enter_cuda();
    nccl::Config config;
    void* context = nullptr;
    int devices = 0;
    CALL(plugin.init(&context, 0, &config, print_log, nullptr));
    CALL(plugin.devices(&devices));
    require(devices > 0, "the plugin has a device");
    const char* const protocols = std::getenv("NCCL_PROTO");
    std::fprintf(stderr, "NCCL would find NCCL_PROTO=%s\n", protocols ? protocols : "");

    for (int device = 0; device < devices; ++device) {
        Driver driver(plugin, context, device, argv[2], argv[3] == std::string("1"));
        for (int at = 4; at < argc; ++at)
            driver.run(argv[at] == std::string("cuda") ? Memory::cuda : Memory::host);
    }
    CALL(plugin.finalize(context));
}
