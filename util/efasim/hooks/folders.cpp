// libc's functions that list a folder. After the real entries of a merged one come those that the tree adds.
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>

#include <array>
#include <cstdlib>

#include "hook.hpp"
#include "overlay.hpp"

namespace efasim {
namespace {

// A listing that has run out of real entries.
struct Sequel {
    std::atomic<DIR*> real;
    DIR* added;
};
constinit std::array<Sequel, 64> sequels{};

Sequel* sequel_of(DIR* listing) {
    for (Sequel& sequel : sequels) {
        if (sequel.real == listing) return &sequel;
    }
    return nullptr;
}

Sequel* begin_sequel(DIR* listing) {
    const Place place(::dirfd(listing), ".");
    if (!place.is_merged()) return nullptr;
    for (Sequel& sequel : sequels) {
        if (DIR* nobody = nullptr; !sequel.real.compare_exchange_strong(nobody, listing)) continue;
        sequel.added = NEXT(opendir)(place.in_tree());
        return &sequel;
    }
    return nullptr;
}

void end_sequel(DIR* listing) {
    Sequel* const sequel = is_null(listing) ? nullptr : sequel_of(listing);
    if (!sequel) return;
    if (sequel->added) NEXT(closedir)(sequel->added);
    sequel->real = nullptr;
}

dirent* next_added_entry(DIR* listing) {
    const int error = errno;
    Sequel* sequel = sequel_of(listing);
    if (!sequel) sequel = begin_sequel(listing);
    dirent* entry = nullptr;
    while (sequel && sequel->added && (entry = NEXT(readdir)(sequel->added))) {
        if (!really_exists(::dirfd(listing), entry->d_name)) break;
    }
    errno = error;
    return entry;
}

using EntryFilter = int (*)(const dirent*);
using EntryOrder = int (*)(const dirent**, const dirent**);

// libc's own scandir goes past the hooks, so it scans each layer.
int scan_both(const Place& place, dirent*** list, EntryFilter filter, EntryOrder order) {
    int count = NEXT(scandir)(place.c_str(), list, filter, order);
    dirent** added = nullptr;
    const int added_count = count < 0 ? 0 : NEXT(scandir)(place.in_tree(), &added, filter, nullptr);
    for (int index = 0; index < added_count; ++index) {
        Path path;
        ((path += place.shown()) += "/") += added[index]->d_name;
        const bool is_new = !really_exists(AT_FDCWD, path.c_str());
        if (void* const longer = is_new ? ::reallocarray(*list, count + 1, sizeof(void*)) : nullptr) {
            *list = static_cast<dirent**>(longer);
            (*list)[count++] = added[index];
        } else {
            std::free(added[index]);
        }
    }
    std::free(added);
    if (order && count > 1) std::qsort(*list, count, sizeof(void*), reinterpret_cast<comparison_fn_t>(order));
    return count;
}

}  // namespace
}  // namespace efasim

HOOK DIR* opendir(const char* path) { return NEXT(opendir)(efasim::Place(AT_FDCWD, path).c_str()); }

HOOK dirent* readdir(DIR* listing) {
    dirent* const entry = NEXT(readdir)(listing);
    if (!entry) return efasim::next_added_entry(listing);
    if (entry->d_type == DT_SOCK && efasim::Place(::dirfd(listing), entry->d_name).device())
        entry->d_type = DT_CHR;
    return entry;
}

HOOK void rewinddir(DIR* listing) noexcept {
    efasim::end_sequel(listing);
    NEXT(rewinddir)(listing);
}

HOOK int closedir(DIR* listing) {
    efasim::end_sequel(listing);
    return NEXT(closedir)(listing);
}

HOOK int scandir(const char* path, dirent*** list, efasim::EntryFilter filter, efasim::EntryOrder order) {
    const efasim::Place place(AT_FDCWD, path);
    if (place.is_merged()) return efasim::scan_both(place, list, filter, order);
    return NEXT(scandir)(place.c_str(), list, filter, order);
}

HOOK int glob(const char* pattern, int flags, int (*on_error)(const char*, int), glob_t* found) noexcept {
    const std::string_view text = efasim::is_null(pattern) || efasim::is_null(found) ? "" : pattern;
    if ((flags & GLOB_ALTDIRFUNC) || !(text.starts_with("/sys/") || text.starts_with("/dev/")))
        return NEXT(glob)(pattern, flags, on_error, found);
    found->gl_opendir = [](const char* path) -> void* { return ::opendir(path); };
    found->gl_readdir = [](void* listing) { return ::readdir(static_cast<DIR*>(listing)); };
    found->gl_closedir = [](void* listing) { ::closedir(static_cast<DIR*>(listing)); };
    found->gl_stat = ::stat;
    found->gl_lstat = ::lstat;
    return NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}

static_assert(sizeof(dirent) == sizeof(dirent64));
ALSO_NAMED(readdir, readdir64);
ALSO_NAMED(scandir, scandir64);
ALSO_NAMED(glob, glob64);
