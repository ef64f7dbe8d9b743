#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "core/sizes.h"

namespace xfer::impl::tensor {

/// The control block that a target shares with one initiator on its host. It starts as zeros.
///
/// Before each step of a write to a mapped region, the initiator sets `writing` and then reads its
/// slot in `grants`. To revoke, the target clears that slot and then reads `writing`. All four
/// accesses are sequentially consistent, so the initiator stops or the target waits. An initiator
/// that reads checks its slot after the read, so the target never waits for a reader.
struct RmaControlBlock {
  static constexpr size_t kSlots = 4096;

  /// The attachment to which the initiator may be writing, or 0.
  alignas(kCacheLine) std::atomic<uint64_t> writing;
  /// The number of the attachment that has each slot, or 0.
  alignas(kCacheLine) std::array<std::atomic<uint64_t>, kSlots> grants;
};

}  // namespace xfer::impl::tensor
