#include "overlay.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <charconv>

#include "hook.hpp"
#include "host/config.hpp"

namespace efasim {
namespace {

// A copy, since a program may clear or overwrite its environment.
std::string_view tree_root() {
    static constinit char text[Config::max_root_size];
    static constinit std::atomic<std::size_t> size = 0;
    if (const char* const root = size == 0 ? std::getenv(Config::root_variable) : nullptr)
        size = std::string_view(root).copy(text, sizeof text);
    return {text, size};
}
[[maybe_unused]] const std::string_view root_at_start = tree_root();

bool kernel_stat(int directory, const char* path, struct stat& status) {
    return ::syscall(SYS_newfstatat, directory, path, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

bool append_link(Path& path, const char* link) {
    return path.append_from([&](char* buffer, std::size_t room) {
        return ::syscall(SYS_readlinkat, AT_FDCWD, link, buffer, room);
    });
}

bool append_directory(Path& path, int directory) {
    if (directory == AT_FDCWD)
        return path.append_from(
            [](char* buffer, std::size_t room) { return ::syscall(SYS_getcwd, buffer, room) - 1; });
    char link[32] = "/proc/self/fd/";
    std::to_chars(link + std::strlen(link), std::end(link) - 1, directory);
    return append_link(path, link);
}

// Moves `position` past it.
std::string_view next_component(std::string_view path, std::size_t& position) {
    for (;;) {
        const std::size_t start = std::min(path.find_first_not_of('/', position), path.size());
        position = std::min(path.find('/', start), path.size());
        if (const std::string_view name = path.substr(start, position - start); name != ".") return name;
    }
}

bool is_overlaid(std::string_view path, std::size_t start) {
    const std::string_view top = next_component(path, start);
    return top == "sys" || top == "dev";
}

class ErrnoKept {
public:
    ErrnoKept() = default;
    ErrnoKept(const ErrnoKept&) = delete;
    ~ErrnoKept() { errno = error_; }

private:
    int error_ = errno;
};

}  // namespace

Place::Place(int directory, const char* path, Links links) : for_kernel_(path) {
    const std::string_view root = tree_root();
    if (is_null(path) || !*path || root.empty()) return;
    const ErrnoKept kept;
    Path absolute;
    if (*path != '/' && !append_directory(absolute, directory)) return;
    (absolute += *path == '/' ? "" : "/") += path;

    const bool starts_in_tree = absolute.view().starts_with(root);
    const std::size_t start = starts_in_tree ? root.size() : 0;
    if (!is_overlaid(absolute.view(), start)) return;
    root_size_ = (resolved_ += root).size();
    walk(absolute, start, links);

    // What starts in the tree stays there, or a program that empties TMPDIR would find itself in /dev.
    if (resolved_.overflowed() || (starts_in_tree && !hiding_size_))
        layer_ = Layer::real;
    else if (is_emulated())
        for_kernel_ = in_tree();
    else if (diverted_)
        for_kernel_ = shown();
}

void Place::walk(Path& rest, std::size_t start, Links links) {
    const auto go_up = [&] { resolved_.cut_to(std::max(resolved_.view().rfind('/'), root_size_)); };
    for (int links_left = 40; !resolved_.overflowed();) {
        const std::string_view name = next_component(rest.view(), start), after = rest.view().substr(start);
        if (name.empty()) break;
        if (name == "..") {
            go_up();
            if (resolved_.size() < hiding_size_) hiding_size_ = 0;
            diverted_ = true;
            continue;
        }
        (resolved_ += "/") += name;
        struct stat status {};
        const bool found = kernel_stat(AT_FDCWD, in_tree(), status);
        type_ = status.st_mode & S_IFMT;
        empty_ = status.st_size == 0;
        if (type_ == S_IFLNK && (links == Links::follow || !after.empty()) && links_left-- > 0) {
            Path target;  // all are relative
            append_link(target, in_tree());
            rest = target += after;
            start = 0;
            go_up();
            diverted_ = true;
        } else if (type_ != S_IFDIR) {
            resolved_ += after;
            if (!after.empty()) type_ = 0;
            layer_ = found || hiding_size_ ? Layer::tree : Layer::real;
            return;
        } else if (!hiding_size_ && (status.st_mode & S_ISVTX)) {
            hiding_size_ = resolved_.size();
        }
    }
    type_ = S_IFDIR;
    if (resolved_.size() == root_size_)
        resolved_ += "/";
    else
        layer_ = hiding_size_ || !really_exists(AT_FDCWD, shown()) ? Layer::tree : Layer::both;
}

std::optional<unsigned> Place::device() const {
    if (!is_emulated() || type_ != S_IFSOCK) return std::nullopt;
    const std::string_view path = resolved_.view();
    unsigned number = 0;
    std::from_chars(&path[path.find_last_not_of("0123456789")] + 1, path.data() + path.size(), number);
    return number;
}

bool really_exists(int directory, const char* path) {
    const ErrnoKept kept;
    struct stat status {};
    return kernel_stat(directory, path, status);
}

}  // namespace efasim
