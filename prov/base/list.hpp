// An intrusive list: joining and leaving allocate nothing, and a destroyed element leaves by itself.
#pragma once

#include <cstddef>

namespace srd {

// A base class of the element. One that is in several lists at once has a Hook for each, told apart by Tag.
template <class Tag = void>
class Hook {
public:
    Hook() = default;
    Hook(const Hook&) = delete;
    Hook& operator=(const Hook&) = delete;
    ~Hook() {
        if (linked()) unlink();
    }

    bool linked() const { return next_ != this; }
    void unlink() {
        previous_->next_ = next_;
        next_->previous_ = previous_;
        next_ = previous_ = this;
    }

private:
    template <class, class>
    friend class List;

    void move_before(Hook& position) {
        if (linked()) unlink();
        Hook* const previous = position.previous_;
        next_ = &position;
        previous_ = previous;
        previous->next_ = position.previous_ = this;
    }

    Hook* next_ = this;
    Hook* previous_ = this;
};

template <class T, class Tag = void>
class List {
public:
    // Stays valid when the element that it points to leaves the list.
    class Iterator {
    public:
        explicit Iterator(Hook<Tag>* at) : at_(at), next_(at->next_) {}
        T& operator*() const { return static_cast<T&>(*at_); }
        void operator++() { *this = Iterator(next_); }
        bool operator!=(const Iterator& other) const { return at_ != other.at_; }

    private:
        Hook<Tag>* at_;
        Hook<Tag>* next_;
    };

    Iterator begin() { return Iterator(head_.next_); }
    Iterator end() { return Iterator(&head_); }
    bool empty() const { return !head_.linked(); }
    T* front() { return empty() ? nullptr : static_cast<T*>(head_.next_); }
    T* back() { return empty() ? nullptr : static_cast<T*>(head_.previous_); }
    // Null at the end.
    T* after(T& element) { return element_at(static_cast<Hook<Tag>&>(element).next_); }
    T* before(T& element) { return element_at(static_cast<Hook<Tag>&>(element).previous_); }
    // By walking.
    std::size_t count() const {
        std::size_t count = 0;
        for (const Hook<Tag>* at = head_.next_; at != &head_; at = at->next_) ++count;
        return count;
    }

    // Also takes the element out of the list that it was in.
    void push_back(T& element) { static_cast<Hook<Tag>&>(element).move_before(head_); }

    void push_front(T& element) {
        remove(element);
        static_cast<Hook<Tag>&>(element).move_before(*head_.next_);
    }

    T* pop_front() {
        T* element = front();
        if (element) remove(*element);
        return element;
    }

    void append(List& other) {
        while (T* element = other.front()) push_back(*element);
    }

    template <class Predicate>
    T* find(Predicate wanted) {
        for (Hook<Tag>* at = head_.next_; at != &head_; at = at->next_) {
            if (wanted(static_cast<T&>(*at))) return static_cast<T*>(at);
        }
        return nullptr;
    }

    static void remove(T& element) { static_cast<Hook<Tag>&>(element).unlink(); }

private:
    T* element_at(Hook<Tag>* at) { return at == &head_ ? nullptr : static_cast<T*>(at); }

    Hook<Tag> head_;
};

}  // namespace srd
