#pragma once

#include <cstdint>

namespace xfer::impl {

/// The result of one attempt to advance a call.
enum class Progress : uint8_t {
  kDone,
  kMoved,
  kBusy,     ///< Only other calls moved. There may be more to do, so do not sleep.
  kStalled,  ///< Nothing can move until the doorbell rings.
};

}  // namespace xfer::impl
