#pragma once

#include <algorithm>
#include <cstdint>

#include "transport/connection.h"

namespace xfer::impl {

/// A copy of the end of a stream: the bytes that the peer has not acknowledged. Positions count
/// from the stream's start. An empty buffer holds no memory.
class ReplayBuffer {
 public:
  ReplayBuffer() = default;
  ReplayBuffer(const ReplayBuffer&) = delete;
  ReplayBuffer& operator=(const ReplayBuffer&) = delete;
  ~ReplayBuffer() { release(end_); }

  uint64_t end() const { return end_; }
  uint64_t size() const { return end_ - std::min(begin_, end_); }

  /// Extends the stream by the first `bytes` of `pieces`.
  void append(Pieces pieces, size_t bytes);
  /// Drops the bytes before `position`, even those that have yet to be appended.
  void release(uint64_t position);

  /// Fills `pieces` with what follows `position`, and returns the part that it has used.
  Pieces read(uint64_t position, std::span<BufferView> pieces) const;

 private:
  struct Block;
  class BlockPool;

  Block* oldest_ = nullptr;
  Block* newest_ = nullptr;
  uint64_t oldest_start_ = 0;
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
};

}  // namespace xfer::impl
