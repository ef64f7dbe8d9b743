#pragma once

#include <cstddef>
#include <span>
#include <vector>
#include <xfer/xfer.hpp>

namespace xfer::bench {

/// Where a buffer is allocated.
struct BufferLocation {
  int device = XFER_HOST;
  bool user = false;  ///< Whether host memory comes from the heap, and not from xfer_alloc.
  size_t offset = 0;  ///< The bytes between the start of the allocation and the array.

  bool on_device() const { return device != XFER_HOST; }
};

/// An array in host or device memory.
class BenchBuffer {
 public:
  BenchBuffer() = default;
  BenchBuffer(size_t bytes, BufferLocation placement);

  std::span<std::byte> span() {
    return (from_heap_.empty() ? std::span<std::byte>(from_xfer_) : std::span(from_heap_))
        .subspan(offset_);
  }

  /// Fills the array with bytes that no correct result consists of.
  void poison();

 private:
  std::vector<std::byte> from_heap_;
  Buffer<std::byte> from_xfer_;
  size_t offset_ = 0;
};

}  // namespace xfer::bench
