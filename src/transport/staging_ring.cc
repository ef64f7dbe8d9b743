#include "transport/staging_ring.h"

#include <bit>

namespace xfer::impl {

StagingRing::StagingRing(Buffer memory, size_t max_readings)
    : memory_(memory), readings_(std::bit_ceil(max_readings)) {}

std::optional<Buffer> StagingRing::borrow(size_t bytes, size_t readers, size_t window) {
  bytes = round_up(bytes, kApart);
  if (offset_ > 0 && offset_ + bytes > std::min(window, capacity())) {
    lap_start_ += capacity();
    offset_ = 0;
  }
  const uint64_t start = lap_start_ + offset_;
  // Readers are asked only about slots that are in the way, since asking is a cache miss.
  for (; oldest_ < newest_; ++oldest_) {
    const Reading& oldest = readings_[oldest_ & (readings_.size() - 1)];
    const bool fits = start + bytes <= oldest.slot_start + capacity();
    if (fits && newest_ - oldest_ + readers <= readings_.size()) break;
    if (!oldest.channel->is_released(oldest.number)) return std::nullopt;
  }
  slot_start_ = start;
  const Buffer slot = memory_.slice(offset_, bytes);
  offset_ += bytes;
  return slot;
}

}  // namespace xfer::impl
