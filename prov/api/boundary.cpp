#include "api/boundary.hpp"

#include "base/log.hpp"

namespace srd::api {

int current_exception_to_errno() noexcept {
    const auto report = [](const std::exception& error, int code) {
        log::write(log::Level::warning, error.what());
        return -code;
    };
    try {
        throw;
    } catch (const Error& error) {
        return report(error, error.code());
    } catch (const std::bad_alloc& error) {
        return report(error, FI_ENOMEM);
    } catch (const std::system_error& error) {
        return report(error, error.code().value());
    } catch (const std::exception& error) {
        return report(error, FI_EOTHER);
    } catch (...) {
        return -FI_EOTHER;
    }
}

}  // namespace srd::api
