#include "core/crypto.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_pwhash_argon2id.h>
#include <sys/random.h>

#include <cerrno>

#include "core/error.h"
#include "core/sizes.h"

namespace xfer::impl {

std::string random_bytes(size_t count) {
  // libsodium's generator is not used, because it ends the process on failure.
  std::string bytes(count, '\0');
  for (size_t filled = 0; filled < count;) {
    const ssize_t got = ::getrandom(&bytes[filled], count - filled, 0);
    if (got < 0 && errno != EINTR) fail_errno("getrandom");
    if (got > 0) filled += static_cast<size_t>(got);
  }
  return bytes;
}

uint64_t random_id() {
  uint64_t id = 0;
  random_bytes(sizeof id).copy(reinterpret_cast<char*>(&id), sizeof id);
  return id >> 1 | 1;
}

std::string to_hex(std::string_view bytes) {
  return fmt::format("{:02x}", fmt::join(bytes_of(bytes), bytes_of(bytes) + bytes.size(), ""));
}

std::string random_name() { return to_hex(random_bytes(16)); }

std::string hmac(std::string_view key, std::string_view message) {
  std::string tag(crypto_auth_hmacsha256_BYTES, '\0');
  crypto_auth_hmacsha256_state state;
  ::crypto_auth_hmacsha256_init(&state, bytes_of(key.empty() ? "" : key), key.size());
  ::crypto_auth_hmacsha256_update(&state, bytes_of(message), message.size());
  ::crypto_auth_hmacsha256_final(&state, writable_bytes_of(tag));
  return tag;
}

std::string hash_password(std::string_view password) {
  constexpr int kPasses = 2;
  constexpr std::string_view kSalt = "xfer local names";
  static_assert(kSalt.size() == crypto_pwhash_argon2id_SALTBYTES);
  std::string hash(kSecretBytes, '\0');
  if (::crypto_pwhash_argon2id(writable_bytes_of(hash), hash.size(), password.data(),
                               password.size(), bytes_of(kSalt), kPasses, 16 * kMiB,
                               crypto_pwhash_argon2id_ALG_ARGON2ID13) != 0) {
    fail_errno("hashing the token");
  }
  return hash;
}

}  // namespace xfer::impl
