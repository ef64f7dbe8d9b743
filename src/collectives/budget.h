#pragma once

#include <cstddef>

#include "core/settings.h"

namespace xfer::impl {

/// How a communicator divides its staging buffer. The same on all ranks.
struct Budget {
  /// Throws if the buffer is too small for so many ranks.
  Budget(const Settings& settings, int ranks);

  size_t collectives;  ///< The first bytes of the buffer.
  size_t tick;         ///< The most that one tick of a collective stages, or fetches.
  size_t message;      ///< The largest chunk of a collective.

  size_t eager_per_peer;  ///< Next, a ring for each peer's small sends.
  size_t bulk;            ///< Last, one ring for the chunks of all large sends.
  size_t bulk_chunk;
};

}  // namespace xfer::impl
