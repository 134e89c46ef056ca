// What all of libfabric's objects have in common: a fid, and a refusal to close while others depend on them.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstring>
#include <string_view>
#include <utility>

#include "api/boundary.hpp"

namespace srd::api {

// `Fid` is libfabric's public structure, and `Self` the class that derives from this. Self may hide the
// defaults of close(), bind(), control(), open_ops(), set_ops() and to_text().
template <class Self, class Fid, std::size_t fid_class>
class Object : public Fid {
public:
    Object(const Object&) = delete;
    Object& operator=(const Object&) = delete;

    // For a pointer that came through one of our own tables.
    static Self& from(Fid* object) { return static_cast<Self&>(*object); }
    static Self& from(::fid* object) { return from(reinterpret_cast<Fid*>(object)); }

    // For one that the program passed as an argument, which may be of another class or provider.
    static Self* try_from(::fid* object) {
        return object && object->ops == &fid_ops ? &from(object) : nullptr;
    }
    static Self& checked_from(::fid* object, const char* expected) {
        if (!try_from(object)) refuse(FI_EINVAL, "the argument is not ", expected, " of srd");
        return from(object);
    }

    // Runs before the destructor, and may refuse.
    void close() {}
    // False in a forked child, where closing would disturb the parent.
    bool ours_to_close() const { return true; }
    void bind(::fid*, std::uint64_t) { refuse(FI_ENOSYS, "nothing can be bound to this object"); }
    void control(int command, void*) { refuse(FI_ENOSYS, "this object has no control command ", command); }
    void* open_ops(std::string_view name) { refuse(FI_ENOSYS, "this object has no operations named ", name); }

    void set_ops(std::string_view name, void*) {
        refuse(FI_ENOSYS, "this object takes no operations named ", name);
    }
    std::string to_text() const { return concat("srd object ", static_cast<const void*>(this), '\n'); }

    std::atomic<std::size_t> users = 0;

protected:
    explicit Object(void* context) : Fid{} { this->fid = {fid_class, context, &fid_ops}; }
    ~Object() = default;

private:
    static int close_fid(::fid* object) {
        Self& self = from(object);
        if (!self.ours_to_close()) return 0;
        if (self.users > 0)
            refuse(FI_EBUSY, "the object is in use; close what was opened on it or bound to it first");
        self.close();
        delete &self;
        return 0;
    }
    static int bind_fid(::fid* object, ::fid* other, std::uint64_t flags) {
        from(object).bind(&required(other, "the object to bind"), flags);
        return 0;
    }
    static int control_fid(::fid* object, int command, void* argument) {
        from(object).control(command, argument);
        return 0;
    }
    static int open_fid_ops(::fid* object, const char* name, std::uint64_t flags, void** ops, void*) {
        allow_only(flags, 0);
        required(ops, "ops") = from(object).open_ops(&required(name, "name"));
        return 0;
    }

    static int set_fid_ops(::fid* object, const char* name, std::uint64_t flags, void* ops, void*) {
        allow_only(flags, 0);
        from(object).set_ops(&required(name, "name"), ops);
        return 0;
    }
    // The core passes the text so far, and the room that is left after it.
    static int append_text(const ::fid* object, char* text, std::size_t room) {
        std::snprintf(text + std::strlen(text), room, "%s",
                      from(const_cast<::fid*>(object)).to_text().c_str());
        return 0;
    }

    // Not const, because libfabric's pointers to such tables are not.
    static inline constinit fi_ops fid_ops{
        .size = sizeof(fi_ops),
        .close = guarded<close_fid>,
        .bind = guarded<bind_fid>,
        .control = guarded<control_fid>,
        .ops_open = guarded<open_fid_ops>,
        .tostr = guarded<append_text>,
        .ops_set = guarded<set_fid_ops>,
    };
};

// For an object whose public structure is only a fid.
struct BareFid {
    ::fid fid;
};

// Keeps an object from being closed.
template <class T>
class Use {
public:
    Use() = default;
    explicit Use(T& object) : object_(&object) { ++object_->users; }
    Use(Use&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
    Use& operator=(Use other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Use() {
        if (object_) --object_->users;
    }

    T* get() const { return object_; }
    T* operator->() const { return object_; }
    T& operator*() const { return *object_; }
    explicit operator bool() const { return object_; }

private:
    T* object_ = nullptr;
};

// The body of every "open" call.
template <class T, class Fid, class... Arguments>
int open_object(Fid** result, Arguments&&... arguments) {
    Fid*& slot = required(result, "the pointer for the result");
    slot = new T(std::forward<Arguments>(arguments)...);
    return 0;
}

}  // namespace srd::api
