// At most N elements, stored in place. Unused slots are neither initialised nor copied.
#pragma once

#include <cassert>
#include <cstddef>

namespace srd {

template <class T, std::size_t N>
class InlineVector {
public:
    InlineVector() {}
    InlineVector(const InlineVector& other) { *this = other; }
    InlineVector& operator=(const InlineVector& other) {
        if (this == &other) return *this;
        size_ = other.size_;
        for (std::size_t index = 0; index < other.size_; ++index) elements_[index] = other.elements_[index];
        return *this;
    }

    std::size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    const T* begin() const { return elements_; }
    const T* end() const { return elements_ + size_; }
    const T& operator[](std::size_t index) const { return elements_[index]; }

    void clear() { size_ = 0; }
    void push_back(const T& element) {
        assert(size_ < N);
        elements_[size_++] = element;
    }

private:
    std::size_t size_ = 0;
    T elements_[N];
};

}  // namespace srd
