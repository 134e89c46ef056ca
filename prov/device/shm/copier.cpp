#include "device/shm/copier.hpp"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>

#include "base/clock.hpp"

namespace srd::shm {
namespace {

constexpr std::uint8_t copies_per_trial = 127, copies_per_quick_trial = 7;

// A trial sees only the writer's time. This is about what it takes the reader to go to memory, in ns a byte.
constexpr float handicap(Stores stores) { return stores == Stores::non_temporal ? 0.05F : 0; }

#ifdef __x86_64__
constexpr bool stores_differ = true;

void copy_lines(Stores stores, std::byte* to, const std::byte* from, std::size_t size) {
    if (stores == Stores::string) {
        asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
        return;
    }
    for (std::size_t line = 0; line < size; line += cache_line) {
        for (std::size_t at = line; at < line + cache_line; at += sizeof(__m128i))
            _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                             _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
    _mm_sfence();
}
#else
constexpr bool stores_differ = false;

void copy_lines(Stores, std::byte* to, const std::byte* from, std::size_t size) {
    std::memcpy(to, from, size);
}
#endif

}  // namespace

void copy_with(Stores stores, std::byte* to, Bytes from) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
    const std::size_t tail = (from.size() - head) % cache_line, end = from.size() - tail;
    if (tail > 0) __builtin_prefetch(to + end, 1);
    if (stores == Stores::ordinary)
        std::memcpy(to + head, from.data() + head, end - head);
    else
        copy_lines(stores, to + head, from.data() + head, end - head);
    copy_bytes(to + end, from.data() + end, tail);
    copy_bytes(to, from.data(), head);  // last, since the reader may be polling this line
}

std::optional<Stores> StoreChoice::next_trial() {
    if (--until_trial_ > 0) [[likely]]
        return std::nullopt;
    if (quick_trials_ > 0) --quick_trials_;
    until_trial_ = quick_trials_ > 0 ? copies_per_quick_trial : copies_per_trial;
    return tried_ = static_cast<Stores>((static_cast<std::size_t>(tried_) + 1) % costs_.size());
}

void StoreChoice::record(Stores stores, float ns_per_byte) {
    const float sample = ns_per_byte + handicap(stores);
    float& cost = costs_[static_cast<std::size_t>(stores)];
    // An interruption can only lengthen a sample, so a short one counts for more.
    cost = cost == 0       ? sample
           : sample < cost ? (cost + sample) / 2
                           : cost + (std::min(sample, 2 * cost) - cost) / 4;
    const float* const least = std::ranges::min_element(costs_);
    if (*least > 0 && *least < 0.9F * costs_[static_cast<std::size_t>(best_)])
        best_ = static_cast<Stores>(least - costs_.data());
}

void Copier::copy(std::byte* to, Bytes from) {
    StoreChoice& choice =
        by_size_[std::min<std::size_t>(std::bit_width(from.size() / (4 * KiB)), by_size_.size() - 1)];
    const std::optional<Stores> trial = stores_differ ? choice.next_trial() : std::nullopt;
    if (!trial) return copy_with(choice.best(), to, from);
    // The fences wait for the stores, which would otherwise be timed with whatever comes next.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const Time start = Clock::now();
    copy_with(*trial, to, from);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    choice.record(*trial,
                  static_cast<float>((Clock::now() - start).count() + 1) / static_cast<float>(from.size()));
}

}  // namespace srd::shm
