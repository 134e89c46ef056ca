#include "registration.hpp"

#include <fstream>

#include "io_uring_registrar.hpp"
#include "job.hpp"
#include "memory/huge_mapping.hpp"
#include "memory/registration_cache.hpp"

namespace bench {
namespace {

constexpr srd::Rights rights{.local_write = true};

// A line such as "VmPin: 4 kB".
std::uint64_t bytes_in(const char* file, std::string_view field) {
    std::ifstream lines(file);
    for (std::string line; std::getline(lines, line);)
        if (line.starts_with(field)) return std::stoull(line.substr(field.size())) * KiB;
    return 0;
}

// By how much `action` raises such a line.
std::uint64_t growth_of(const char* file, std::string_view field, auto action) {
    const std::uint64_t before = bytes_in(file, field);
    action();
    return std::max(bytes_in(file, field), before) - before;
}

double microseconds_for(auto action) {
    const auto start = Clock::now();
    action();
    return Seconds(Clock::now() - start).count() * 1e6;
}

double median_of(double seconds, auto sample) {
    std::vector<double> samples;
    const auto end = Clock::now() + Seconds(seconds);
    while (samples.size() < 5 || Clock::now() < end) samples.push_back(sample());
    std::sort(samples.begin(), samples.end());
    return samples[samples.size() / 2];
}

class Meter {
public:
    explicit Meter(double seconds) : seconds_(seconds) {}

    const char* strategy() const { return device_.name(); }

    RegistrationRow measure(const char* mapping, srd::MutableBytes memory) {
        RegistrationRow row{mapping, memory.size()};
        row.huge_bytes = growth_of("/proc/self/smaps_rollup",
                                   "AnonHugePages:", [&] { std::memset(memory.data(), 1, memory.size()); });
        try {
            measure_cold(memory, row);
            measure_cached(memory, row);
            row.pinned = keeps_discarded_page(memory);
        } catch (const srd::Error& refusal) {
            row.note = refusal.what();
        }
        return row;
    }

private:
    void measure_cold(srd::MutableBytes memory, RegistrationRow& row) {
        srd::SharedRegistration held;
        const auto pin = [&] { held = device_.register_memory(memory, rights); };
        const auto release = [&] { held.reset(); };
        row.vm_pin_bytes = growth_of("/proc/self/status", "VmPin:", pin);
        row.register_us = median_of(seconds_, [&] {
            release();
            return microseconds_for(pin);
        });
        release();
        row.release_us = median_of(seconds_, [&] {
            pin();
            return microseconds_for(release);
        });
    }

    void measure_cached(srd::MutableBytes memory, RegistrationRow& row) {
        const auto cache = srd::with_cache(device_, {.count = 1, .bytes = max_size});
        if (!cache) {
            row.note = "no cache: it needs CAP_SYS_ADMIN";
            return;
        }
        const auto pin = [&] { return cache->register_memory(memory, rights); };
        // A page fault meanwhile keeps a registration out of the cache.
        const auto keep = [&] {
            for (int tries = 0; tries < 10 && device_.registrations_held() == 0; ++tries) pin();
            return device_.registrations_held() != 0;
        };
        if (!keep()) {
            row.note = "not cached: other processes may map these pages";
            return;
        }

        // A hit on a few pages is too short to time alone.
        const std::size_t batch = std::max<std::size_t>(1, 4 * srd::MiB / std::max(memory.size(), 4 * KiB));
        row.hit_us = median_of(seconds_, [&] {
            return microseconds_for([&] {
                       for (std::size_t i = 0; i < batch; ++i) pin();
                   }) /
                   static_cast<double>(batch);
        });
        row.miss_us = median_of(seconds_, [&] {
            cache->retire(*pin());
            return microseconds_for(pin);
        });
    }

    // It breaks up a huge page, so it comes last.
    bool keeps_discarded_page(srd::MutableBytes memory) {
        const srd::SharedRegistration held = device_.register_memory(memory, rights);
        if (madvise(memory.data(), 1, MADV_REMOVE) != 0) madvise(memory.data(), 1, MADV_DONTNEED);
        return memory[0] == std::byte{0} && device_.read_pinned(*held, memory.data()) == std::byte{1};
    }

    double seconds_;
    IoUringRegistrar device_{2};
};

RegistrationRow measure_shared(Meter& meter, std::size_t size) {
    const srd::Descriptor file(or_fail(memfd_create("srd-bench", MFD_CLOEXEC), "create shared memory"));
    or_fail(ftruncate(file.get(), static_cast<off_t>(size)), "size shared memory");
    const srd::Mapping mapping(size, file.get());
    return meter.measure("shared", {mapping.as<std::byte>(), size});
}

RegistrationRow measure_private(Meter& meter, std::size_t size) {
    const srd::Mapping mapping(size);
    madvise(mapping.as<void>(), size, MADV_NOHUGEPAGE);
    return meter.measure("private", {mapping.as<std::byte>(), size});
}

RegistrationRow measure_huge(Meter& meter, std::size_t size) {
    const srd::Mapping mapping = srd::map_huge_pages(srd::round_up(size, srd::huge_page_size()));
    return meter.measure("huge", mapping.bytes().first(size));
}

}  // namespace

RegistrationReport measure_registration(std::span<const std::uint64_t> sizes, double seconds) {
    std::optional<Meter> meter;
    try {
        meter.emplace(seconds);
    } catch (const srd::Error& refusal) {
        throw ExitError(Exit::unavailable, std::string("nothing here can pin memory: ") + refusal.what());
    }
    RegistrationReport report{meter->strategy()};
    for (const std::uint64_t size : sizes)
        for (const auto measure : {measure_shared, measure_private, measure_huge})
            report.rows.push_back(measure(*meter, size));
    return report;
}

}  // namespace bench
