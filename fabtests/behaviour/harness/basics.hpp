// What every test uses: checked calls, waits with a deadline, handles, buffers and settings.
// These report trouble by throwing, as Catch's macros work neither in a child process nor on a second thread.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <sys/uio.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

// A libfabric call that must not fail.
#define OK(call) behaviour::require_success((call), #call)

// A data transfer call that must be accepted, after making progress if the queue is full.
#define POST(call) behaviour::post([&]() -> ssize_t { return (call); }, #call)

#define SKIP_ON_EFA_WITHOUT_IP() \
    if (behaviour::over_efa()) SKIP_BECAUSE("EFA has no host names, ports or socket addresses")

namespace behaviour {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// Only a failing test waits this long, so it is generous.
constexpr Duration patience = 20s;
constexpr int patience_ms = patience.count();

constexpr size_t KiB = 1024;
constexpr size_t MiB = 1024 * KiB;

// One size for each way that a message can travel.
constexpr size_t small = 100;
constexpr size_t medium = 16 * KiB;
constexpr size_t large = MiB + 13;

// No release of libfabric gives this bit a meaning.
constexpr uint64_t unknown_flag = 1ULL << 15;

// The caller's place in the source, so that a failure names the test's line and not the harness's.
struct Where {
    Where(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
    const char* file;
    int line;
};

[[noreturn]] void fail(const std::string& what, Where where = {});
void require_success(ssize_t result, const char* call, Where where = {});
void post(const std::function<ssize_t()>& call, const char* text, Where where = {});

// Polls this thread's nodes until the condition holds, and sleeps briefly while they are idle.
void until(const std::function<bool()>& condition, Duration limit = patience, Where where = {});

// Polls for a while, to give what must not happen a chance to.
void settle(Duration period = 25ms);

inline bool has(uint64_t flags, uint64_t wanted) { return (flags & wanted) == wanted; }
inline bool contains(const std::string& text, const std::string& part) {
    return text.find(part) != std::string::npos;
}

// A context that is only ever compared.
inline void* context(uintptr_t number) { return reinterpret_cast<void*>(number); }

void close_or_complain(fid* object);

// Owns a libfabric object.
template <class T>
class Handle {
public:
    Handle() = default;
    Handle(Handle&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    ~Handle() {
        if (object_) close_or_complain(id());
    }

    operator T*() const { return object_; }
    T* operator->() const { return object_; }
    T** out() { return &object_; }
    fid* id() const { return &object_->fid; }

    // Keeps the object if the provider refuses.
    int close() {
        const int result = fi_close(id());
        if (result == 0) object_ = nullptr;
        return result;
    }

private:
    T* object_ = nullptr;
};

// Bytes that start out as a filler, and that Catch prints as a summary.
struct Buffer : std::vector<uint8_t> {
    Buffer() = default;
    explicit Buffer(size_t size) : vector(size, 0xEE) {}
    Buffer(const void* bytes, size_t size);

    Buffer slice(size_t offset, size_t length) const { return {data() + offset, length}; }
    bool untouched() const { return *this == Buffer(size()); }
    void scribble();
    iovec whole() { return {data(), size()}; }
    // Covers the buffer with uneven pieces.
    std::vector<iovec> split(size_t pieces);
};
std::ostream& operator<<(std::ostream& stream, const Buffer& buffer);

// Bytes that depend on the seed and on their position.
Buffer pattern(size_t size, uint64_t seed = 1);

// Sets an environment variable for a scope.
class Setting {
public:
    Setting(const char* name, const std::string& value);
    Setting(const Setting&) = delete;
    ~Setting();

private:
    const char* name_;
    std::optional<std::string> previous_;
};

// The configuration that the suite was started in.
bool over_shm();
bool over_efa();
bool on_accelerator();  // See accelerator.hpp.
bool single_copy_allowed();
bool lossy();
// The network device's counters.
inline const char* packets_sent() { return over_efa() ? "efa_packets_sent" : "udp_packets_sent"; }
inline const char* packets_received() { return over_efa() ? "efa_packets_received" : "udp_packets_received"; }

// Collects what this process and its children write to standard error during a scope.
class CapturedStderr {
public:
    CapturedStderr();
    CapturedStderr(const CapturedStderr&) = delete;
    ~CapturedStderr();
    std::string text() const;

private:
    int file_;
    int saved_;
};

// Holds a UDP port on 127.0.0.1 and never answers.
class SilentPort {
public:
    SilentPort();
    SilentPort(const SilentPort&) = delete;
    ~SilentPort();
    int socket() const { return socket_; }
    int number() const { return number_; }
    std::string service() const { return std::to_string(number_); }

private:
    int socket_;
    int number_;
};

// An even one, which no endpoint's further paths will take meanwhile.
inline std::string free_service() {
    for (;;) {
        if (const SilentPort port; port.number() % 2 == 0) return port.service();
    }
}

}  // namespace behaviour
