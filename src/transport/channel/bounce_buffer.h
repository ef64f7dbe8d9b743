#pragma once

#include <cstdint>
#include <vector>

#include "core/os/mapping.h"
#include "core/sizes.h"

namespace xfer::impl {

/// A channel's single bounce buffer, for payloads that must be copied to this rank and have no
/// destination in host memory.
class BounceBuffer {
 public:
  /// Returns space for message `number`, or null while an earlier message occupies the buffer.
  /// Messages up to number `released` have vacated it.
  std::byte* acquire(uint64_t number, size_t bytes, uint64_t released) {
    if (occupant_ < number && occupant_ > released) return nullptr;
    occupant_ = number;
    if (bytes <= pages_.size()) return pages_.base();
    if (slot_.size() < bytes + kCacheLine) slot_.resize(bytes + kCacheLine);
    return slot_.data() + (-reinterpret_cast<uintptr_t>(slot_.data()) % kCacheLine);
  }

  /// Gives later messages of up to `bytes` pages that never move, so that a NIC can write to them.
  std::byte* make_registrable(size_t bytes) {
    pages_ = Mapping::of_private_pages(bytes);
    return pages_.base();
  }

 private:
  Mapping pages_;
  std::vector<std::byte> slot_;
  uint64_t occupant_ = 0;
};

}  // namespace xfer::impl
