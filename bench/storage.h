#pragma once

#include <cstddef>
#include <span>
#include <vector>
#include <xfer/xfer.hpp>

namespace xfer::bench {

struct Placement {
  int device = XFER_HOST;
  bool user = false;  ///< Whether host memory comes from the heap, and not from xfer_alloc.
};

/// An array in any kind of memory.
class Storage {
 public:
  Storage() = default;
  Storage(size_t bytes, Placement placement);

  std::byte* data() { return from_heap_.empty() ? from_xfer_.data() : from_heap_.data(); }
  size_t size() const { return from_heap_.size() + from_xfer_.size(); }
  bool on_device() const { return on_device_; }
  std::span<std::byte> span() { return {data(), size()}; }

  void write(size_t offset, std::span<const std::byte> bytes);
  std::vector<std::byte> read(size_t offset, size_t bytes);
  /// Fills it with bytes that no right result is made of.
  void poison();

 private:
  bool on_device_ = false;
  std::vector<std::byte> from_heap_;
  Buffer<std::byte> from_xfer_;
};

}  // namespace xfer::bench
