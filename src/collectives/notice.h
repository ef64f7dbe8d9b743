#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/error.h"

namespace xfer::impl {

/// What a rank tells its peers outside any call.
struct Notice {
  enum Kind : uint32_t { kFailed, kRefused, kLeaving };

  Kind kind = kLeaving;
  uint64_t call = 0;  ///< The sender's last completed collective, or the one that it refuses.
  Error error{XFER_OK, ""};

  /// Cuts the text and the list of ranks to fit a transport's notice.
  std::string encode() const;
  /// Nothing if the bytes are malformed, or name a rank outside [0, ranks).
  static std::optional<Notice> decode(std::string_view bytes, int ranks);
};

}  // namespace xfer::impl
