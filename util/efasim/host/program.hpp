// Whether the loader will put our library into a program. Nothing here allocates.
#pragma once

#include "path.hpp"

namespace efasim {

class Program {
public:
    enum class Obstacle { none, static_linking, other_machine, privilege };

    // For a script, its interpreter counts. A file that cannot be run has no obstacle: exec will say why.
    Program(const char* name, bool search_path);

    const char* file() const { return file_.c_str(); }
    Obstacle obstacle() const { return obstacle_; }
    // What follows the file's name in a sentence.
    const char* explanation() const;
    // Whether the file names the libraries or the paths that lead to a device.
    bool mentions_verbs() const;

private:
    void find(std::string_view name);
    // False if it has moved on to an interpreter.
    bool inspect();

    Path file_;
    Obstacle obstacle_ = Obstacle::none;
};

}  // namespace efasim
