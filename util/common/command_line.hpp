// CLI11, set up alike for every program. It is slow to compile: include this in one file of each.
#pragma once

#include <CLI/CLI.hpp>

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

// Unlike CLI::Range, this refuses NaN and says its bounds plainly.
inline CLI::Validator between(double least, double most) {
    std::ostringstream bounds;
    bounds << std::setprecision(10) << least << " to " << most;
    return {[=, bounds = bounds.str()](const std::string& text) {
                char* rest = nullptr;
                const double value = std::strtod(text.c_str(), &rest);
                const bool good = !text.empty() && *rest == '\0' && value >= least && value <= most;
                return good ? "" : "'" + text + "' is not a number from " + bounds;
            },
            ""};
}

inline std::string not_empty(const std::string& text) { return text.empty() ? "needs a name" : ""; }

}  // namespace tool
