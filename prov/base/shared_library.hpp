// A library that the provider can do without, loaded when it is needed.
#pragma once

#include <dlfcn.h>

#include "base/error.hpp"

namespace srd {

// Never closed: its objects may outlive us. It throws `error`, with the remedy, if it or a function is
// missing.
class SharedLibrary {
public:
    SharedLibrary(const char* name, int error, const char* remedy)
        : handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)), error_(error), remedy_(remedy) {
        if (!handle_) refuse(error, ::dlerror(), "; ", remedy);
    }

    template <class Function>
    void find_if_there(Function*& function, const char* name) const {
        function = reinterpret_cast<Function*>(::dlsym(handle_, name));
    }

    template <class Function>
    void find(Function*& function, const char* name) const {
        find_if_there(function, name);
        if (!function) refuse(error_, name, " is missing; ", remedy_);
    }

private:
    void* handle_;
    int error_;
    const char* remedy_;
};

}  // namespace srd
