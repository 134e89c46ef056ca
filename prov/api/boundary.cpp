#include "api/boundary.hpp"

#include "base/log.hpp"

namespace srd::api {

int current_exception_to_errno() noexcept {
    const auto report = [](const std::exception& error, int code) {
        log::write(log::Level::warning, error.what());
        // The kernel's word for a limit that has been reached. To libfabric's callers it means "poll and
        // retry".
        return code == EAGAIN ? -FI_ENOMEM : -code;
    };
    try {
        throw;
    } catch (const Error& error) {
        return report(error, error.code());
    } catch (const std::bad_alloc&) {
        log::write(log::Level::warning, "the process is out of memory or address space; see ulimit -v");
        return -FI_ENOMEM;
    } catch (const std::system_error& error) {
        return report(error, error.code().value());
    } catch (const std::exception& error) {
        return report(error, FI_EOTHER);
    } catch (...) {
        return -FI_EOTHER;
    }
}

}  // namespace srd::api
