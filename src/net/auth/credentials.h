#pragma once

#include <string>
#include <string_view>

#include "core/settings.h"
#include "net/address.h"

namespace xfer::impl {

/// What a connection requires of its peer.
struct Credentials {
  /// Whether a connection to `peer` must use TLS.
  bool needs_tls(const Address& peer) const {
    return !peer.is_local() && (encryption == Encryption::kRequired ||
                                (encryption == Encryption::kAuto && !peer.is_loopback()));
  }

  std::string secret;
  Encryption encryption = Encryption::kAuto;
  bool same_user = false;  ///< Check the peer's user over TCP too. A local socket always does.
};

/// The credentials for an address that the user has named. A peer must have the token or, on
/// loopback without a token, run as the same user. Throws if anyone could connect, unless the
/// settings allow that. The error starts with `where`, and asks for a token on `whom`.
Credentials credentials_at(bool is_loopback, const Settings& settings, std::string_view where,
                           std::string_view whom);

}  // namespace xfer::impl
