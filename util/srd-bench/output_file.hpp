// A file that is replaced whole or not at all, whether the run fails, is interrupted, or fills the disk.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/signals.hpp"
#include "failure.hpp"

namespace bench {

class OutputFile {
public:
    // Fails at once if it could not be written, which is better than after the run.
    explicit OutputFile(const std::string& name) : action_("write " + name), path_(name) {
        std::error_code absent;
        const std::filesystem::file_status status = std::filesystem::status(path_, absent);
        is_stream_ = exists(status) && !is_regular_file(status);
        errno = EISDIR;
        check(!is_directory(status) && (!exists(status) || access(path_.c_str(), W_OK) == 0));
        if (is_stream_) return;
        path_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path_));
        check(access(path_.parent_path().c_str(), W_OK) == 0);
    }

    void replace_with(const std::string& text) const {
        if (is_stream_) return check(write(path_, text));
        const srd::SignalsBlocked blocked;
        const std::filesystem::path draft = path_.parent_path() / srd::concat(".srd-bench.", getpid());
        const bool written = write(draft, text);
        if (struct stat old{}; written && stat(path_.c_str(), &old) == 0) chmod(draft.c_str(), old.st_mode);
        if (written && rename(draft.c_str(), path_.c_str()) == 0) return;
        const int error = errno;
        unlink(draft.c_str());
        errno = error;
        check(false);
    }

private:
    static bool write(const std::filesystem::path& path, const std::string& text) {
        std::ofstream file(path);
        file << text;
        file.close();
        return file.good();
    }
    void check(bool succeeded) const { or_fail(succeeded ? 0 : -1, action_.c_str()); }

    std::string action_;
    std::filesystem::path path_;
    bool is_stream_;
};

}  // namespace bench
