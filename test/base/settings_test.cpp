#include "base/settings.hpp"

#include <cstdlib>
#include <map>

#include "base/error.hpp"
#include "base/misspelt_settings.hpp"
#include "base/parse.hpp"
#include "support/catch.hpp"

namespace srd {
namespace {

// The settings with this variable alone, or else the reason why it is refused.
struct Outcome {
    Outcome(const std::string& name, const char* value) {
        for (const SettingSpec& spec : setting_specs()) ::unsetenv(concat("FI_SRD_", spec.name).c_str());

        const std::string variable = "FI_SRD_" + name;
        ::setenv(variable.c_str(), value, 1);
        try {
            settings = Settings::from_environment();
        } catch (const Error& error) {
            code = error.code();
            reason = error.what();
        }
        ::unsetenv(variable.c_str());
    }
    bool says(const std::string& text) const { return reason.find(text) != std::string::npos; }

    Settings settings;
    int code = 0;
    std::string reason;
};

Settings with(const std::string& name, const char* value) {
    const Outcome outcome(name, value);
    REQUIRE(outcome.reason.empty());
    return outcome.settings;
}

TEST_CASE("values are parsed in any letter case, with spaces and units", "[base]") {
    CHECK(parse::integer(" 42\t") == 42U);
    CHECK(parse::size("4096") == 4096U);
    CHECK(parse::size("64k") == 64 * KiB);
    CHECK(parse::size(" 1 MiB ") == MiB);
    CHECK(parse::size("5GB") == 5120 * MiB);
    CHECK(parse::duration("200US") == 200us);
    CHECK(parse::duration("2 ms") == 2ms);
    CHECK(parse::duration("0") == 0s);
    CHECK(parse::integer("01500") == 1500U);
    CHECK(parse::size("1.5M") == 1536 * KiB);
    CHECK(parse::duration("1.5s") == 1500ms);
    CHECK(parse::duration(".25 ms") == 250us);
    CHECK(parse::duration("2min") == 120s);
    CHECK(parse::unquote(" 'a b'\r") == "a b");
    CHECK(parse::list(" srd, shm,,") == std::vector<std::string_view>{"srd", "shm"});
    CHECK(parse::probability("1.0") == 1);
    CHECK(parse::probability("50 %") == 0.5);
    CHECK(parse::probability("0.25") == 0.25);
}

TEST_CASE("the cache obeys libfabric's own settings, as sites write them", "[base]") {
    const auto limits = [](const char* name, const char* value, const char* our_count = "") {
        ::setenv(name, value, 1);
        const Settings settings = with("MR_CACHE_COUNT", our_count);
        ::unsetenv(name);
        return std::array{settings.cache_count, settings.cache_bytes};
    };
    const auto [count, bytes] = std::array{Settings{}.cache_count, Settings{}.cache_bytes};
    using Limits = std::array<std::uint64_t, 2>;
    CHECK(limits("FI_MR_CACHE_MAX_COUNT", " 0x10\r") == Limits{16, bytes});
    CHECK(limits("FI_MR_CACHE_MAX_COUNT", "16", "8") == Limits{8, bytes});
    CHECK(limits("FI_MR_CACHE_MAX_COUNT", "0", "8") == Limits{0, bytes});
    CHECK(limits("FI_MR_CACHE_MAX_COUNT", "many") == Limits{count, bytes});
    CHECK(limits("FI_MR_CACHE_MAX_SIZE", "64M") == Limits{count, 64 * MiB});
    CHECK(limits("FI_MR_CACHE_MAX_SIZE", "-1") == Limits{count, UINT64_MAX});
    CHECK(limits("FI_MR_CACHE_MAX_SIZE", "0") == Limits{count, bytes});
    CHECK(limits("FI_MR_CACHE_MONITOR", "Disabled") == Limits{0, bytes});
    CHECK(limits("FI_MR_CACHE_MONITOR", "memhooks") == Limits{count, bytes});
}

TEST_CASE("bad and overflowing values are not parsed", "[base]") {
    for (const char* text : {"", "-1", "1.5", "1 2", "0x10", "18446744073709551616"})
        CHECK_FALSE(parse::integer(text));
    for (const char* text : {"K", "1T", "1.000", "1.2.3K", "1,5K", "17179869184G"})
        CHECK_FALSE(parse::size(text));
    for (const char* text : {"5", "1.5", "25h", "-1s", "86401s"}) CHECK_FALSE(parse::duration(text));
    for (const char* text : {"1", "5", "1.1", "101%", "-0.1", "nan", "5%%"})
        CHECK_FALSE(parse::probability(text));
}

TEST_CASE("a host may come with its port", "[base]") {
    const auto read = [](const char* text) {
        const auto place = parse::host_and_port(text);
        return place ? concat(place->host, ' ', place->port.value_or(0)) : "bad";
    };
    CHECK(read(" node7 ") == "node7 0");
    CHECK(read("node7:09000") == "node7 9000");
    CHECK(read("fd00::7") == "fd00::7 0");
    CHECK(read("[fd00::7]") == "fd00::7 0");
    CHECK(read("[fd00::7]:9000") == "fd00::7 9000");
    for (const char* text : {"", ":9000", "node7:", "node7:65536", "node7:http", "[fd00::7", "[fd00::7]9000"})
        CHECK(read(text) == "bad");
}

TEST_CASE("a setting with a wrong prefix is recognised, and other programs' variables are not", "[base]") {
    for (const char* name : {"FI_SDR_AUTH_KEY", "SRD_AUTH_KEY", "FI_SRDAUTH_KEY", "OFI_SRD_AUTH_KEY",
                             "FI_OFI_SRD_AUTH_KEY", "FI_SR_AUTHKEY", "fi-srd-auth-key", "FI__SRD_AUTH_KEY"}) {
        const SettingSpec* const meant = setting_meant_by(name);
        CHECK(concat(name, ' ', meant ? meant->name : "") == concat(name, " AUTH_KEY"));
    }
    for (const char* name : {"FI_TCP_IFACE", "FI_UDP_IFACE", "FI_RXD_IFACE", "FI_SHM_STATS", "SRD_BUILD",
                             "AUTH_KEY", "SSD_DEVICE"})
        CHECK_FALSE(setting_meant_by(name));
}

TEST_CASE("a blank setting leaves the defaults", "[base]") {
    const Settings settings = with("TIMEOUT_MS", "  ");
    CHECK(settings.device == DeviceChoice::automatic);
    CHECK(settings.shm);
    CHECK(settings.ports.first == 0);
    CHECK(settings.timeout == 10s);
    CHECK_FALSE(settings.strict_ah);
    CHECK_FALSE(settings.print_stats);
    CHECK_FALSE(settings.faults.affect_datagrams());
}

TEST_CASE("each flag takes every spelling", "[base]") {
    for (const auto& [name, field] : {std::pair{"SHM", &Settings::shm},
                                      {"SINGLE_COPY", &Settings::single_copy},
                                      {"STRICT_AH", &Settings::strict_ah},
                                      {"STATS", &Settings::print_stats}}) {
        INFO(name);
        for (const char* yes : {"1", "Yes", " ON ", "true"}) CHECK(with(name, yes).*field);
        for (const char* no : {"0", "NO", "off ", "False"}) CHECK_FALSE(with(name, no).*field);
    }
}

TEST_CASE("each other setting reaches its field", "[base]") {
    CHECK(with("DEVICE", " UDP ").device == DeviceChoice::udp);
    CHECK(with("DEVICE", "Efa").device == DeviceChoice::efa);
    CHECK(with("IFACE", " eth0 ").interface == "eth0");
    CHECK(with("PORTS", "9000 - 9100").ports.first == 9000);
    CHECK(with("PORTS", "9000:9100").ports.last == 9100);
    CHECK(with("PORTS", "9000").ports.last == 9000);
    CHECK(with("PORTS", "ANY").ports.first == 0);
    CHECK(with("TIMEOUT_MS", "250").timeout == 250ms);
    CHECK(with("TIMEOUT_MS", "2s").timeout == 2s);
    CHECK(with("TIMEOUT_MS", "\"1.5s\"\r").timeout == 1500ms);
    CHECK(with("TIMEOUT_MS", "0").timeout == 0s);
    CHECK(with("UNEXPECTED_BYTES", "64K").unexpected_bytes == 64 * KiB);

    const Faults faults =
        with("FAULTS", "Loss=50%, dup = 0.25,reorder=100%,delay=200us,seed=7,status=3@10").faults;
    CHECK(faults.loss == 0.5);
    CHECK(faults.duplication == 0.25);
    CHECK(faults.reordering == 1);
    CHECK(faults.delay == 200us);
    CHECK(faults.seed == 7);
    CHECK(faults.status == 3);
    CHECK(faults.status_operation == 10);
}

TEST_CASE("a bad value is refused with the setting's name and what it accepts", "[base]") {
    const std::multimap<std::string, const char*> near_misses{{"PORTS", "0"},
                                                              {"PORTS", "9100-9000"},
                                                              {"PORTS", "1-65536"},
                                                              {"PORTS", "9000-"},
                                                              {"TIMEOUT_MS", "-1"},
                                                              {"FAULTS", "loss"},
                                                              {"TIMEOUT_MS", "86400001"},
                                                              {"FAULTS", "loss=2"},
                                                              {"FAULTS", "fire=1"},
                                                              {"PATHS", "0"},
                                                              {"PATHS", "17"},
                                                              {"FAULTS", "status=3@0"},
                                                              {"UNEXPECTED_BYTES", "1.5"},
                                                              {"FAULTS", "loss=1"},
                                                              {"TIMEOUT_MS", "10.000"}};
    for (const SettingSpec& spec : setting_specs()) {
        if (spec.name == std::string("IFACE")) continue;  // judged against the host's interfaces, later
        if (spec.name == std::string("AUTH_KEY")) continue;
        std::vector<const char*> values{"perhaps"};
        for (auto [entry, end] = near_misses.equal_range(spec.name); entry != end; ++entry)
            values.push_back(entry->second);
        for (const char* value : values) {
            INFO(spec.name << '=' << value);
            const Outcome outcome(spec.name, value);
            CHECK(outcome.code == FI_EINVAL);
            CHECK(outcome.says(concat("FI_SRD_", spec.name, "=\"", value)));
            CHECK(outcome.says(spec.accepts));
        }
    }
}

TEST_CASE("the default that a setting lists means the same when typed, in any letter case", "[base]") {
    for (const SettingSpec& spec : setting_specs()) {
        INFO(spec.name);
        std::string shouted = concat(' ', spec.default_value, ' ');
        for (char& letter : shouted) letter = static_cast<char>(std::toupper(letter));
        CHECK(with(spec.name, spec.default_value) == with(spec.name, ""));
        CHECK(with(spec.name, shouted.c_str()) == Settings{});
    }
}

TEST_CASE("a job key signs as the same key does, and as no other", "[base]") {
    const Bytes statement = bytes_of("statement");
    const Proof proof = Outcome("AUTH_KEY", "open sesame").settings.job_key.sign({statement});
    CHECK(Outcome("AUTH_KEY", " open sesame\n").settings.job_key.verify(proof, {statement}));
    CHECK_FALSE(Outcome("AUTH_KEY", "open sesame").settings.job_key.verify(proof, {statement.first(3)}));
    CHECK_FALSE(Outcome("AUTH_KEY", "Open sesame").settings.job_key.verify(proof, {statement}));
    CHECK_FALSE(Outcome("AUTH_KEY", "").settings.job_key.verify(proof, {statement}));
}

TEST_CASE("an overlong job key is refused without being printed", "[base]") {
    const Outcome outcome("AUTH_KEY", ("sesame" + std::string(JobKey::max_size, '!')).c_str());
    CHECK(outcome.says("FI_SRD_AUTH_KEY"));
    CHECK_FALSE(outcome.says("sesame"));
}

}  // namespace
}  // namespace srd
