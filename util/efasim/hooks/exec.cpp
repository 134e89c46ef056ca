// Keeps a program that the command starts from silently going without the device. A test suite also starts
// many that have no use for one, so the signs of that in a program's file decide.
#include <alloca.h>
#include <spawn.h>
#include <sys/uio.h>
#include <unistd.h>

#include <charconv>
#include <cstdarg>

#include "hook.hpp"
#include "host/config.hpp"
#include "host/program.hpp"

namespace efasim {
namespace {

void say_of(const Program& program, std::string_view before, std::string_view after) {
    Path line;
    ((((line += "efasim: ") += before) += program.file()) += after) += "\n";
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.c_str(), line.size());
}

bool keeps_launch(char* const* environment) {
    bool preloads = false, has_root = false;
    for (; !is_null(environment) && *environment; ++environment) {
        const std::string_view entry = *environment;
        preloads |= entry.starts_with("LD_PRELOAD=") && entry.find(EFASIM_PRELOAD) != std::string_view::npos;
        has_root |= entry.starts_with(Config::root_variable);
    }
    return preloads && has_root;
}

bool may_start(const char* name, bool search_path, char* const* environment) {
    if (is_null(name)) return true;
    const Program program(name, search_path);
    const bool obstructed = program.obstacle() != Program::Obstacle::none;
    if (!obstructed && keeps_launch(environment)) return true;
    const bool needs_device = program.mentions_verbs();
    if (obstructed && needs_device) {
        say_of(program, "refused: ", program.explanation());
        errno = EACCES;
        return false;
    }
    // Such as sudo, whose own command has no device either.
    if (program.obstacle() == Program::Obstacle::privilege) say_of(program, "", program.explanation());
    if (needs_device)
        say_of(program, "", " has no device, since its environment lacks LD_PRELOAD or EFASIM_ROOT");
    return true;
}

// On the stack, since the child of a vfork() must not allocate.
int with_listed_words(const char* first, va_list rest, auto start) {
    va_list counted;
    va_copy(counted, rest);
    std::size_t count = 1;
    for (const char* word = first; !is_null(word); word = va_arg(counted, const char*)) ++count;
    va_end(counted);
    auto** const words = static_cast<char**>(alloca(count * sizeof(char*)));
    words[0] = const_cast<char*>(first);
    for (std::size_t index = 1; index < count; ++index) words[index] = va_arg(rest, char*);
    return start(words, rest);
}

}  // namespace
}  // namespace efasim

HOOK int execve(const char* path, char* const* words, char* const* environment) noexcept {
    return efasim::may_start(path, false, environment) ? NEXT(execve)(path, words, environment) : -1;
}
HOOK int execv(const char* path, char* const* words) noexcept {
    return efasim::may_start(path, false, environ) ? NEXT(execv)(path, words) : -1;
}
HOOK int execvp(const char* name, char* const* words) noexcept {
    return efasim::may_start(name, true, environ) ? NEXT(execvp)(name, words) : -1;
}
HOOK int execvpe(const char* name, char* const* words, char* const* environment) noexcept {
    return efasim::may_start(name, true, environment) ? NEXT(execvpe)(name, words, environment) : -1;
}

HOOK int fexecve(int file, char* const* words, char* const* environment) noexcept {
    char path[32] = "/proc/self/fd/";
    std::to_chars(path + std::strlen(path), std::end(path) - 1, file);
    return efasim::may_start(path, false, environment) ? NEXT(fexecve)(file, words, environment) : -1;
}

// libc's own would not come through the above.
#define LISTED_EXEC(function, call)                                                              \
    HOOK int function(const char* path, const char* first, ...) noexcept {                       \
        va_list listed;                                                                          \
        va_start(listed, first);                                                                 \
        const int result = efasim::with_listed_words(                                            \
            first, listed, [&](char** words, [[maybe_unused]] va_list rest) { return (call); }); \
        va_end(listed);                                                                          \
        return result;                                                                           \
    }
LISTED_EXEC(execl, execv(path, words))
LISTED_EXEC(execlp, execvp(path, words))
LISTED_EXEC(execle, execve(path, words, va_arg(rest, char**)))

HOOK int posix_spawn(pid_t* child, const char* path, const posix_spawn_file_actions_t* actions,
                     const posix_spawnattr_t* options, char* const* words, char* const* environment) {
    if (!efasim::may_start(path, false, environment)) return errno;
    return NEXT(posix_spawn)(child, path, actions, options, words, environment);
}
HOOK int posix_spawnp(pid_t* child, const char* name, const posix_spawn_file_actions_t* actions,
                      const posix_spawnattr_t* options, char* const* words, char* const* environment) {
    if (!efasim::may_start(name, true, environment)) return errno;
    return NEXT(posix_spawnp)(child, name, actions, options, words, environment);
}
