// A library that the provider can do without, loaded when it is needed.
#pragma once

#include <dlfcn.h>

#include "base/error.hpp"

namespace srd {

// Never closed: its objects may outlive us. It throws `error`, with the remedy, if it or a function is
// missing.
class SharedLibrary {
public:
    // Becomes whichever function pointer it initialises.
    struct Symbol {
        template <class Function>
        operator Function*() const {
            return reinterpret_cast<Function*>(address);
        }
        void* address;
    };

    SharedLibrary(const char* name, int error, const char* remedy)
        : handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)), error_(error), remedy_(remedy) {
        if (!handle_) refuse(error, ::dlerror(), "; ", remedy);
    }

    Symbol find_if_there(const char* name) const { return {::dlsym(handle_, name)}; }
    Symbol find(const char* name) const {
        const Symbol symbol = find_if_there(name);
        if (!symbol.address) refuse(error_, name, " is missing; ", remedy_);
        return symbol;
    }
    // A preloaded library's, if there is one.
    Symbol find_as_program_would(const char* name) const {
        void* const global = ::dlsym(RTLD_DEFAULT, name);
        return global ? Symbol{global} : find(name);
    }

private:
    void* handle_;
    int error_;
    const char* remedy_;
};

}  // namespace srd
