#include "harness/basics.hpp"

#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <thread>

#include "harness/node.hpp"
#include "support/catch.hpp"

namespace behaviour {

namespace {

std::string_view environment(const char* name) {
    const char* value = getenv(name);
    return value ? value : "";
}

}  // namespace

void fail(const std::string& what, Where where) {
    throw std::runtime_error(std::string(where.file) + ":" + std::to_string(where.line) + ": " + what);
}

void require_success(ssize_t result, const char* call, Where where) {
    if (result < 0) fail(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)), where);
}

void post(const std::function<ssize_t()>& call, const char* text, Where where) {
    ssize_t result = 0;
    until([&] { return (result = call()) != -FI_EAGAIN; }, patience, where);
    require_success(result, text, where);
}

void until(const std::function<bool()>& condition, Duration limit, Where where) {
    constexpr int rounds_before_sleeping = 20;
    const auto deadline = Clock::now() + limit;
    int idle_rounds = 0;
    while (!condition()) {
        if (Clock::now() > deadline) fail("gave up waiting", where);
        if (Node::poll_all()) {
            idle_rounds = 0;
        } else if (++idle_rounds > rounds_before_sleeping) {
            std::this_thread::sleep_for(20us);
        }
    }
}

void settle(Duration period) {
    const auto end = Clock::now() + period;
    until([&] { return Clock::now() >= end; }, period + patience);
}

void close_or_complain(fid* object) {
    const size_t kind = object->fclass;
    if (const int result = fi_close(object)) {
        FAIL_CHECK("closing an object of class " << kind << ": " << fi_strerror(-result));
    }
}

Buffer::Buffer(const void* bytes, size_t size)
    : vector(static_cast<const uint8_t*>(bytes), static_cast<const uint8_t*>(bytes) + size) {}

void Buffer::scribble() { std::fill(begin(), end(), uint8_t{0x5A}); }

std::vector<iovec> Buffer::split(size_t pieces) {
    std::vector<iovec> result;
    size_t offset = 0;
    for (size_t i = 1; i <= pieces; ++i) {
        const size_t length = i == pieces ? size() - offset : (size() - offset) / 3;
        result.push_back({data() + offset, length});
        offset += length;
    }
    return result;
}

std::ostream& operator<<(std::ostream& stream, const Buffer& buffer) {
    const std::string_view bytes(reinterpret_cast<const char*>(buffer.data()), buffer.size());
    stream << buffer.size() << " bytes:" << std::hex;
    for (const char byte : bytes.substr(0, 8)) stream << ' ' << (byte & 0xFF);
    return stream << " (hash " << std::hash<std::string_view>()(bytes) << ')' << std::dec;
}

Buffer pattern(size_t size, uint64_t seed) {
    Buffer buffer(size);
    uint8_t* bytes = buffer.data();
    uint64_t word = (seed + 1) * 0x9E3779B97F4A7C15;
    for (size_t offset = 0; offset < size; offset += sizeof word) {
        word ^= word << 13;
        word ^= word >> 7;
        word ^= word << 17;
        memcpy(bytes + offset, &word, size - offset < sizeof word ? size - offset : sizeof word);
    }
    return buffer;
}

Setting::Setting(const char* name, const std::string& value) : name_(name) {
    if (const char* previous = getenv(name)) previous_ = previous;
    setenv(name, value.c_str(), 1);
}

Setting::~Setting() {
    if (previous_) {
        setenv(name_, previous_->c_str(), 1);
    } else {
        unsetenv(name_);
    }
}

bool over_shm() { return environment("FI_SRD_SHM") != "0"; }
bool over_efa() { return environment("FI_SRD_DEVICE") == "efa"; }
bool on_accelerator() { return environment("SRD_TEST_ACCELERATOR") == "1"; }
bool single_copy_allowed() { return over_shm() && environment("FI_SRD_SINGLE_COPY") != "0"; }
bool lossy() { return !over_shm() && environment("FI_SRD_FAULTS").find("loss") != std::string_view::npos; }

CapturedStderr::CapturedStderr() : file_(memfd_create("stderr", 0)), saved_(dup(STDERR_FILENO)) {
    if (file_ < 0 || saved_ < 0 || dup2(file_, STDERR_FILENO) < 0) fail("cannot capture standard error");
}

CapturedStderr::~CapturedStderr() {
    dup2(saved_, STDERR_FILENO);
    close(saved_);
    close(file_);
}

std::string CapturedStderr::text() const {
    std::string text(lseek(file_, 0, SEEK_END), '\0');
    if (pread(file_, text.data(), text.size(), 0) < 0) fail("cannot read the captured text");
    return text;
}

SilentPort::SilentPort() : socket_(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    if (bind(socket_, generic, length) || getsockname(socket_, generic, &length)) fail("no free UDP port");
    number_ = ntohs(address.sin_port);
}

SilentPort::~SilentPort() { close(socket_); }

}  // namespace behaviour
