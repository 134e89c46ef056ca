// A path that needs no allocator, for code that an allocator, a signal handler or a vfork's child may reach.
#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>

namespace efasim {

class Path {
public:
    // NOLINTNEXTLINE(*-use-equals-default): most are never used, so the rest is not cleared
    Path() { text_[0] = '\0'; }

    const char* c_str() const { return text_; }
    std::string_view view() const { return {text_, size_}; }
    std::size_t size() const { return size_; }
    // Once something has not fitted, the path is empty and stays so.
    bool overflowed() const { return overflowed_; }

    Path& operator+=(std::string_view more) {
        overflowed_ |= more.size() >= sizeof text_ - size_;
        if (!overflowed_) more.copy(text_ + size_, more.size());
        cut_to(overflowed_ ? 0 : size_ + more.size());
        return *this;
    }
    // Appends what `read(buffer, room)` writes, as readlink does.
    bool append_from(auto read) {
        const long count = read(text_ + size_, sizeof text_ - size_);
        overflowed_ |= count < 0 || static_cast<std::size_t>(count) >= sizeof text_ - size_;
        cut_to(overflowed_ ? 0 : size_ + count);
        return !overflowed_;
    }
    void cut_to(std::size_t size) { text_[size_ = std::min(size, sizeof text_ - 1)] = '\0'; }

private:
    char text_[768];
    std::size_t size_ = 0;
    bool overflowed_ = false;
};

}  // namespace efasim
