#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace xfer::impl {

/// One end of the exchange that opens a connection. It compares the protocol versions, and settles
/// whether TLS follows, which it does if either end wants it. TLS then proves the secret.
///
/// Otherwise each end proves it by challenge and response, without sending it. The dialer proves
/// first, so an unauthenticated client gets nothing to test guesses against. The class does no I/O.
class AuthHandshake {
 public:
  enum class Role : uint8_t { kDialer, kAcceptor };

  /// The longest message of the handshake.
  static constexpr size_t kMaxMessage = 128;

  struct Result {
    std::string reply;      ///< To be sent unless empty, even with a rejection.
    std::string rejection;  ///< Why the peer is rejected: "does not know the job's secret".
  };

  AuthHandshake(Role role, std::string secret, bool wants_tls = false);

  /// The acceptor's first message.
  std::string challenge() const;

  Result receive(std::string_view bytes);

  bool is_done() const { return done_; }
  /// Whether the exchange has ended without a proof, and the TLS handshake comes next.
  bool awaits_tls() const { return wants_tls_ && !peer_nonce_.empty(); }

  /// What one end says of another whose secret differs.
  static std::string_view rejection_by(Role role);

 private:
  std::string proof_by(Role role) const;

  Role role_;
  std::string secret_;
  bool wants_tls_;
  std::string own_nonce_;
  std::string peer_nonce_;
  bool done_ = false;
};

}  // namespace xfer::impl
