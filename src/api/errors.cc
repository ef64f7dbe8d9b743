#include <array>

#include "api/entry.h"

namespace xfer::impl {
namespace {

/// Not an object with a destructor: reporting must work in exit handlers, and without memory.
thread_local std::array<char, 2048> last_error{};

void set_last_error(std::string_view text) {
  last_error[text.copy(last_error.data(), last_error.size() - 1)] = '\0';
}

}  // namespace

xfer_status report_current(std::string_view context) noexcept {
  try {
    const Error error = context.empty() ? Error::current() : Error::current().within(context);
    set_last_error(error.what());
    return error.status();
  } catch (...) {
    set_last_error("the process is out of heap memory");
    return XFER_OUT_OF_MEMORY;
  }
}

}  // namespace xfer::impl

const char* xfer_last_error() { return xfer::impl::last_error.data(); }

const char* xfer_status_name(xfer_status status) { return xfer::impl::status_name(status); }

const char* xfer_version() { return XFER_VERSION_TEXT; }
