#include "bootstrap/admission.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/utils.h>
#include <sys/random.h>

#include <cerrno>

#include "bootstrap/messages.pb.h"
#include "core/error.h"

namespace xfer::impl {
namespace {

constexpr size_t kNonceBytes = 16;

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string encode(const std::string& nonce, const std::string& proof) {
  wire::Admission message;
  message.set_version(kProtocolVersion);
  message.set_nonce(nonce);
  message.set_proof(proof);
  return message.SerializeAsString();
}

bool same_in_constant_time(const std::string& a, const std::string& b) {
  return a.size() == b.size() && ::sodium_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

std::string random_bytes(size_t count) {
  // Not libsodium's, which ends the process if it fails.
  std::string bytes(count, '\0');
  for (size_t filled = 0; filled < count;) {
    const ssize_t got = ::getrandom(&bytes[filled], count - filled, 0);
    if (got < 0 && errno != EINTR) fail_errno("getrandom");
    if (got > 0) filled += static_cast<size_t>(got);
  }
  return bytes;
}

std::string to_hex(std::string_view bytes) {
  std::string digits;
  for (const unsigned char byte : bytes) digits += fmt::format("{:02x}", byte);
  return digits;
}

std::string random_name() { return to_hex(random_bytes(16)); }

std::string authenticate(std::string_view key, std::string_view message) {
  std::string tag(crypto_auth_hmacsha256_BYTES, '\0');
  crypto_auth_hmacsha256_state state;
  ::crypto_auth_hmacsha256_init(&state, bytes_of(key.empty() ? "" : key), key.size());
  ::crypto_auth_hmacsha256_update(&state, bytes_of(message), message.size());
  ::crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(tag.data()));
  return tag;
}

Admission::Admission(Role role, std::string secret)
    : role_(role), secret_(std::move(secret)), own_nonce_(random_bytes(kNonceBytes)) {}

std::string Admission::challenge() const { return encode(own_nonce_, ""); }

std::string Admission::proof_by(Role role) const {
  // The prover's role keeps one end's proof from being sent back as the other's.
  const std::string nonces =
      role_ == Role::kAcceptor ? own_nonce_ + peer_nonce_ : peer_nonce_ + own_nonce_;
  return authenticate(secret_, (role == Role::kDialer ? "xfer dialer" : "xfer acceptor") + nonces);
}

Admission::Step Admission::receive(std::string_view bytes) {
  const std::string refusal = encode("", "");
  wire::Admission heard;
  if (bytes.size() > kMaxMessage ||
      !heard.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) || heard.version() == 0) {
    return {"", "does not speak xfer's protocol"};
  }
  if (heard.version() != kProtocolVersion) {
    return {refusal, fmt::format("speaks protocol version {}, and this process version {}",
                                 heard.version(), kProtocolVersion)};
  }
  if (peer_nonce_.empty()) {
    if (heard.nonce().size() != kNonceBytes) return {"", "does not speak xfer's protocol"};
    peer_nonce_ = heard.nonce();
    if (role_ == Role::kDialer) return {encode(own_nonce_, proof_by(role_)), ""};
  }
  if (role_ == Role::kDialer) {
    done_ = same_in_constant_time(heard.proof(), proof_by(Role::kAcceptor));
    return {"", done_ ? "" : "has another secret; XFER_TOKEN must be the same on all ranks"};
  }
  done_ = same_in_constant_time(heard.proof(), proof_by(Role::kDialer));
  if (!done_) return {refusal, "does not know the job's secret"};
  return {encode("", proof_by(role_)), ""};
}

}  // namespace xfer::impl
