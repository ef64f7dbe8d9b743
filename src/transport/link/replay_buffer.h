#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "transport/connection.h"

namespace xfer::impl {

/// A copy of the end of a stream: the bytes that the peer has not acknowledged. Positions count
/// from the stream's start. An empty buffer holds no blocks.
///
/// It can borrow a large piece instead. That is copied only if its owner needs it back before the
/// peer has acknowledged it.
class ReplayBuffer {
 public:
  /// Copying less than this takes no longer than an acknowledgement.
  static constexpr size_t kLeastBorrowed = 192 * kKiB;

  ReplayBuffer() = default;
  ReplayBuffer(const ReplayBuffer&) = delete;
  ReplayBuffer& operator=(const ReplayBuffer&) = delete;
  ~ReplayBuffer() { release(end_); }

  uint64_t end() const { return end_; }
  uint64_t size() const { return end_ - std::min(begin_, end_); }

  /// Extends the stream by the first `bytes` of `pieces`.
  void append(Pieces pieces, size_t bytes, bool may_borrow);
  /// Drops the bytes before `position`, even those that have yet to be appended.
  void release(uint64_t position);

  /// How many bytes lie between the first that is borrowed and the end.
  uint64_t borrowed() const { return loans_.empty() ? 0 : end_ - loans_.front().position; }
  /// Copies at least `bytes` of it, or all. It begins at the end, which is acknowledged last.
  void copy_borrowed(size_t bytes = SIZE_MAX);

  /// Fills `pieces` with what follows `position`, and returns the part that it has used.
  Pieces read(uint64_t position, std::span<BufferView> pieces);

 private:
  struct Block;
  class BlockPool;

  /// A copy that has been put off.
  struct Loan {
    uint64_t position = 0;
    BufferView from;
    std::byte* to = nullptr;
  };

  std::vector<Loan> loans_;  ///< One for each block that a borrowed piece would fill.
  Block* oldest_ = nullptr;
  Block* newest_ = nullptr;
  uint64_t oldest_start_ = 0;
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
};

}  // namespace xfer::impl
