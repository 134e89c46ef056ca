// Lays the launch's tree over /sys and /dev. A folder that both have shows the entries of both, unless the
// tree's has the sticky bit, which hides the real one. Nothing here allocates, or changes errno.
#pragma once

#include <sys/stat.h>

#include <optional>

#include "host/path.hpp"

namespace efasim {

// Where a program's path leads.
class Place {
public:
    enum class Links { follow, keep_last };

    // As for openat.
    Place(int directory, const char* path, Links links = Links::follow);

    // What to give the kernel in its place.
    const char* c_str() const { return for_kernel_; }

    bool is_emulated() const { return layer_ == Layer::tree; }
    // A real folder to which the tree adds entries.
    bool is_merged() const { return layer_ == Layer::both; }
    // Of either of those: the tree's own path, and the one that the program should see, with no links in it.
    const char* in_tree() const { return resolved_.c_str(); }
    const char* shown() const { return resolved_.c_str() + root_size_; }

    // The device whose file this is.
    std::optional<unsigned> device() const;
    // See host/attributes.hpp.
    bool is_live_attribute() const { return is_emulated() && type_ == S_IFREG && empty_; }

private:
    enum class Layer { real, tree, both };

    void walk(Path& rest, std::size_t start, Links links);

    const char* for_kernel_;
    Layer layer_ = Layer::real;
    Path resolved_;
    std::size_t root_size_ = 0;
    std::size_t hiding_size_ = 0;  // of the part of resolved_ that is a sticky folder
    bool diverted_ = false;        // by a link or a .. that the real folders may lack
    mode_t type_ = 0;
    bool empty_ = false;
};

// As the kernel sees it, and without following a last link.
bool really_exists(int directory, const char* path);

}  // namespace efasim
