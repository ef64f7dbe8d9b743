#pragma once

#include <cstddef>
#include <cstring>

namespace xfer::impl {

/// memcpy, without a call for up to 64 bytes. The pointers may be null if `bytes` is 0.
inline void copy_short(std::byte* to, const std::byte* from, size_t bytes) {
  const auto copy_both_ends = [&](size_t each) __attribute__((always_inline)) {
    std::memcpy(to, from, each);
    std::memcpy(to + bytes - each, from + bytes - each, each);
  };
  if (bytes > 64) {
    std::memcpy(to, from, bytes);
  } else if (bytes > 32) {
    copy_both_ends(32);
  } else if (bytes >= 16) {
    copy_both_ends(16);
  } else if (bytes >= 8) {
    copy_both_ends(8);
  } else if (bytes >= 4) {
    copy_both_ends(4);
  } else {
    for (size_t i = 0; i < bytes; ++i) to[i] = from[i];
  }
}

}  // namespace xfer::impl
