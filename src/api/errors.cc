#include <string>

#include "api/entry.h"

namespace xfer::impl {
namespace {

std::string& last_error() {
  thread_local std::string text;
  return text;
}

}  // namespace

xfer_status report_current(std::string_view context) noexcept {
  try {
    const Error error = context.empty() ? Error::current() : Error::current().within(context);
    last_error() = error.what();
    return error.status();
  } catch (...) {
    last_error() = "out of memory";  // Short enough to need none.
    return XFER_OUT_OF_MEMORY;
  }
}

}  // namespace xfer::impl

const char* xfer_last_error() { return xfer::impl::last_error().c_str(); }

const char* xfer_status_name(xfer_status status) { return xfer::impl::status_name(status); }

const char* xfer_version() { return XFER_VERSION_TEXT; }
