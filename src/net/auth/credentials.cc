#include "net/auth/credentials.h"

#include "core/error.h"

namespace xfer::impl {

Credentials credentials_at(bool is_loopback, const Settings& settings, std::string_view where,
                           std::string_view whom) {
  if (settings.token.empty() && settings.require_token && !is_loopback) {
    fail(XFER_INVALID_ARGUMENT,
         "{}, which others on the network can reach too. Set XFER_TOKEN to the same secret on {}, "
         "or XFER_REQUIRE_TOKEN=false to admit anyone",
         where, whom);
  }
  return {settings.token, settings.encryption, settings.token.empty() && is_loopback};
}

}  // namespace xfer::impl
