#pragma once

// What members and the directory agree on.

#include <algorithm>
#include <cstdint>

#include "core/clock.h"
#include "core/sizes.h"
#include "quant/compression.h"

namespace xfer::impl::store {

inline constexpr uint16_t kDefaultStorePort = 50051;
inline constexpr uint32_t kMaxReplicas = 16;
inline constexpr size_t kMaxKeysInMessage = 1024;
inline constexpr size_t kMaxMessage = 4 * kMiB;

/// In place of XFER_STORE_FULL, if there will be room once the puts under way have ended.
inline constexpr xfer_status kBusy{-1};

/// A segment's handles are numbered in rounds, and the first comes unasked.
inline constexpr uint64_t kFirstRound = 1;

/// A copy of an object is a line that starts with its stamp, and then its bytes.
///
/// Its holder clears the stamp when it drops the copy, and the range is used again only after that.
/// So a reader that finds the stamp after it has read the bytes has read the right ones.
inline constexpr uint64_t kLead = 64;

constexpr uint64_t footprint(uint64_t bytes) { return kLead + round_up(bytes, kLead); }

/// Never 0, and unlike any number that users' data is likely to hold.
inline uint64_t stamp_of(uint64_t version) { return random_key(version, 0) | 1; }

/// A member brings its objects to a new directory only if it has never been out of touch for this
/// long, or for its lease, where finding that nothing listens counts as being in touch. A new
/// directory takes objects for this long, and meanwhile answers nobody. So no member can have
/// missed a removal.
inline constexpr Duration kHandover = std::chrono::seconds(2);

/// Between a member's beats, and between the directory's looks at the leases.
constexpr Duration beat_interval(Duration lease) { return std::min(lease, kHandover) / 8; }

}  // namespace xfer::impl::store
