#pragma once

#include <cstdint>
#include <string_view>

#include "core/error.h"
#include "core/text.h"

namespace xfer::bench {

/// Runs `parse`, and puts the flag's name before its errors.
template <class Parse>
auto in_flag(std::string_view flag, Parse parse) {
  try {
    return parse();
  } catch (const impl::Error& error) {
    throw error.within(flag);
  }
}

inline int64_t integer(std::string_view flag, std::string_view text, int64_t lowest,
                       int64_t highest) {
  return in_flag(flag, [&] { return impl::parse_integer(text, lowest, highest); });
}

}  // namespace xfer::bench
