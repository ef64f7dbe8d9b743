#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace xfer::impl {

inline constexpr size_t kSecretBytes = 32;

std::string random_bytes(size_t count);

std::string to_hex(std::string_view bytes);

/// 32 hexadecimal digits that nobody else will choose.
std::string random_name();

/// HMAC-SHA-256.
std::string authenticate(std::string_view key, std::string_view message);

}  // namespace xfer::impl
