#include "net/auth/auth_handshake.h"

#include <sodium/utils.h>

#include "core/crypto.h"
#include "core/error.h"
#include "net/wire.h"

namespace xfer::impl {
namespace {

constexpr size_t kNonceBytes = 16;

std::string encode(const std::string& nonce, const std::string& proof, bool tls = false) {
  wire::AuthHandshake message;
  message.set_version(kProtocolVersion);
  message.set_nonce(nonce);
  message.set_proof(proof);
  message.set_tls(tls);
  return message.SerializeAsString();
}

bool same_in_constant_time(const std::string& a, const std::string& b) {
  return a.size() == b.size() && ::sodium_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

AuthHandshake::AuthHandshake(Role role, std::string secret, bool wants_tls)
    : role_(role),
      secret_(std::move(secret)),
      wants_tls_(wants_tls),
      own_nonce_(random_bytes(kNonceBytes)) {}

std::string AuthHandshake::challenge() const { return encode(own_nonce_, "", wants_tls_); }

std::string_view AuthHandshake::rejection_by(Role role) {
  return role == Role::kDialer ? "has another secret; XFER_TOKEN must be the same on all ranks"
                               : "does not know the job's secret";
}

std::string AuthHandshake::proof_by(Role role) const {
  // Hashing the prover's role prevents one end's proof from being reflected as the other's.
  const std::string nonces =
      role_ == Role::kAcceptor ? own_nonce_ + peer_nonce_ : peer_nonce_ + own_nonce_;
  return hmac(secret_, (role == Role::kDialer ? "xfer dialer" : "xfer acceptor") + nonces);
}

AuthHandshake::Result AuthHandshake::receive(std::string_view bytes) {
  const std::string rejection = encode("", "");
  wire::AuthHandshake received;
  if (bytes.size() > kMaxMessage ||
      !received.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      received.version() == 0) {
    return {"", "does not speak xfer's protocol"};
  }
  if (received.version() != kProtocolVersion) {
    return {rejection, fmt::format("speaks protocol version {}, and this process version {}",
                                   received.version(), kProtocolVersion)};
  }
  if (awaits_tls()) return {"", "does not speak xfer's protocol"};
  if (peer_nonce_.empty()) {
    if (received.nonce().size() != kNonceBytes) return {"", "does not speak xfer's protocol"};
    peer_nonce_ = received.nonce();
    wants_tls_ = wants_tls_ || received.tls();
    if (wants_tls_) return {role_ == Role::kDialer ? challenge() : "", ""};
    if (role_ == Role::kDialer) return {encode(own_nonce_, proof_by(role_)), ""};
  }
  if (role_ == Role::kDialer) {
    done_ = same_in_constant_time(received.proof(), proof_by(Role::kAcceptor));
    return {"", std::string(done_ ? "" : rejection_by(role_))};
  }
  done_ = same_in_constant_time(received.proof(), proof_by(Role::kDialer));
  if (!done_) return {rejection, std::string(rejection_by(role_))};
  return {encode("", proof_by(role_)), ""};
}

}  // namespace xfer::impl
