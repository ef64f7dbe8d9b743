#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "core/os/fork.h"
#include "core/sizes.h"
#include "device/device.h"
#include "memory/range_allocator.h"

namespace xfer::impl {

/// A large Memory from which buffers are allocated, in whole blocks, and the record of those
/// buffers. The caller serializes the non-const functions. Const functions may run concurrently
/// with them.
class Segment {
 public:
  /// `block_size` is a power of two: 2 MiB, or a page in a segment for small buffers.
  Segment(std::unique_ptr<Memory> memory, size_t block_size);

  size_t block_size() const { return size_t{1} << block_shift_; }
  Memory& memory() const { return *memory_; }
  /// A forked child shares its parent's pages, so it must neither allocate nor release them.
  bool inherited() const { return fork_guard_.inherited(); }

  /// The offset of `address`, if it lies in the segment.
  std::optional<size_t> offset_of(const void* address) const {
    const size_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory_->base());
    return offset < memory_->size() ? std::optional(offset) : std::nullopt;
  }

  /// The offset at which the buffer in the block at `offset` ends, or 0 if the block has none.
  size_t buffer_end(size_t offset) const {
    return ends_[offset >> block_shift_].load(std::memory_order_relaxed);
  }
  bool starts_buffer(size_t offset) const;

  /// Removes a forked child's access to the whole huge pages from `start` to `end`, and leaves the
  /// addresses reserved. A child inherits a host segment's whole mapping. Hiding each gap between
  /// small buffers could exhaust the child's mappings. This function allocates nothing.
  void hide_from_child(size_t start, size_t end) const;

  // A range is reserved from before its pages are committed until after they are released. Those
  // two steps are slow and need no lock. Between them, the range is marked as a buffer.
  std::optional<size_t> reserve(size_t bytes);
  void mark_buffer(size_t offset, size_t bytes) { set_ends(offset, bytes, offset + bytes); }
  void unmark_buffer(size_t offset, size_t bytes) { set_ends(offset, bytes, 0); }
  void release(size_t offset, size_t bytes);

 private:
  void set_ends(size_t offset, size_t bytes, size_t end);

  std::unique_ptr<Memory> memory_;
  int block_shift_;
  ForkGuard fork_guard_;
  RangeAllocator blocks_;
  std::vector<std::atomic<size_t>> ends_;
};

}  // namespace xfer::impl
