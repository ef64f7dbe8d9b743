#pragma once

#include <cstddef>

namespace xfer::impl {

/// The result of a read or a write that does not block.
struct IoResult {
  size_t bytes = 0;
  bool ended = false;  ///< Nothing will ever move in that direction again.
};

}  // namespace xfer::impl
