#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace xfer::impl {

inline constexpr size_t kSecretBytes = 32;

/// Casts to the pointer type that libsodium and Boost.Endian take.
inline const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}
inline unsigned char* writable_bytes_of(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

std::string random_bytes(size_t count);

/// A random number that is neither 0 nor negative as an int64_t.
uint64_t random_id();

std::string to_hex(std::string_view bytes);

/// Returns 32 random hexadecimal digits, for use as a unique name.
std::string random_name();

/// HMAC-SHA-256.
std::string hmac(std::string_view key, std::string_view message);

/// Argon2id, for a digest that other users may see: testing a guess against it is slow.
std::string hash_password(std::string_view password);

}  // namespace xfer::impl
