#include "core/error.h"

#include <cerrno>
#include <new>
#include <system_error>

namespace xfer::impl {

Error Error::current() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {XFER_OUT_OF_MEMORY, "the process is out of heap memory"};
  } catch (const std::system_error& error) {
    return {XFER_SYSTEM_ERROR, error.what()};
  } catch (const std::exception& error) {
    return {XFER_INTERNAL_ERROR, error.what()};
  } catch (...) {
    return {XFER_INTERNAL_ERROR, "an exception of unknown type"};
  }
}

Error Error::within(std::string_view context) const {
  return {status_, fmt::format("{}: {}", context, what()), ranks_};
}

void throw_formatted(xfer_status status, fmt::string_view format, fmt::format_args args) {
  throw Error(status, fmt::vformat(format, args));
}

void fail_errno(std::string_view what) {
  const int code = errno;
  const bool exhausted = code == ENOMEM || code == ENOSPC;
  fail(exhausted ? XFER_OUT_OF_MEMORY : XFER_SYSTEM_ERROR, "{}: {}{}", what,
       std::generic_category().message(code), code == EMFILE ? "; raise `ulimit -n`" : "");
}

const char* status_name(xfer_status status) {
  switch (status) {
    case XFER_OK: return "ok";
    case XFER_INVALID_ARGUMENT: return "invalid argument";
    case XFER_OUT_OF_MEMORY: return "out of memory";
    case XFER_UNSUPPORTED: return "unsupported";
    case XFER_TIMED_OUT: return "timed out";
    case XFER_ABORTED: return "aborted";
    case XFER_MISMATCH: return "mismatch";
    case XFER_PEER_FAILED: return "peer failed";
    case XFER_SYSTEM_ERROR: return "system error";
    case XFER_INTERNAL_ERROR: return "internal error";
    case XFER_EXCLUDED: return "excluded";
    case XFER_NO_QUORUM: return "no quorum";
    case XFER_CANCELLED: return "cancelled";
    case XFER_IN_DOUBT: return "in doubt";
    case XFER_BAD_HANDLE: return "bad handle";
    case XFER_REVOKED: return "revoked";
    case XFER_READ_ONLY: return "read only";
    case XFER_OUT_OF_RANGE: return "out of range";
    case XFER_NOT_FOUND: return "not found";
    case XFER_EXISTS: return "exists";
    case XFER_STORE_FULL: return "store full";
    case XFER_BUFFER_TOO_SMALL: return "buffer too small";
    case XFER_KEY_TOO_LONG: return "key too long";
  }
  return "unknown status";
}

}  // namespace xfer::impl
