// CLI11, set up alike for every program. It is slow to compile: include this in one file of each.
#pragma once

#include <CLI/CLI.hpp>

#include "base/parse.hpp"
#include "common/failure.hpp"

namespace tool {

class CommandLine : public CLI::App {
public:
    CommandLine(const std::string& program, const std::string& summary, const std::string& examples)
        : App(summary, program) {
        footer(examples);
        set_version_flag("--version", program + " " SRD_VERSION);
    }

    // Gives false once it has answered --help or --version.
    [[nodiscard]] bool read(int argc, char** argv) {
        try {
            parse(argc, argv);
            return true;
        } catch (const CLI::Success& answered) {
            exit(answered);
            return false;
        } catch (const CLI::ParseError& error) {
            throw ExitError(Exit::usage, std::string(error.what()) + " (see --help)");
        }
    }
};

// These are for transform(). They read a value as the provider reads a setting, and leave it in the one form
// that CLI11 cannot misread: it would take 01500 for octal.
template <class Read>
CLI::Validator read_by(Read read, const std::string& expected) {
    return {[=](std::string& text) {
                const std::optional<std::string> value = read(srd::parse::unquote(text));
                if (!value) return "'" + text + "' is not " + expected;
                text = *value;
                return std::string();
            },
            ""};
}

inline CLI::Validator number(std::uint64_t least, std::uint64_t most) {
    const auto read = [=](std::string_view text) {
        const std::optional<std::uint64_t> value = srd::parse::integer(text);
        return value && *value >= least && *value <= most ? std::optional(std::to_string(*value))
                                                          : std::nullopt;
    };
    return read_by(read, srd::concat("a number from ", least, " to ", most));
}

inline CLI::Validator seconds(double least, double most) {
    const auto read = [=](std::string_view text) {
        const std::chrono::duration<double> time =
            srd::parse::duration(text).value_or(std::chrono::seconds(-1));
        const double value = srd::parse::real(text).value_or(time.count());
        return value >= least && value <= most ? std::optional(std::to_string(value)) : std::nullopt;
    };
    return read_by(read, srd::concat("a number of seconds from ", least, " to ", most,
                                     ", or such a time with its unit"));
}

inline CLI::Validator word() {
    return read_by(
        [](std::string_view text) { return text.empty() ? std::nullopt : std::optional(std::string(text)); },
        "a name");
}

// For check(), on what must stay as it was typed.
inline std::string not_empty(const std::string& text) { return text.empty() ? "needs a name" : ""; }

// Gives the host of HOST or HOST:PORT. That port goes to `port`, unless it has been given another.
inline std::string take_host(std::string_view text, std::optional<std::uint16_t>& port) {
    const auto place = srd::parse::host_and_port(text);
    if (!place)
        throw ExitError(
            Exit::usage,
            srd::concat('\'', text, "' is not a host, such as node7, node7:9000 or [fd00::7]:9000"));
    if (place->port && port && port != place->port)
        throw ExitError(Exit::usage,
                        srd::concat('\'', text, "' has another port than ", *port, ", which is given too"));
    if (place->port) port = place->port;
    return place->host;
}

}  // namespace tool
