#pragma once

#include <span>

#include "device/device.h"

namespace xfer::test {

/// Presents a test's own host memory as if the library had allocated it.
class PlainMemory final : public impl::Memory {
 public:
  explicit PlainMemory(std::span<std::byte> bytes)
      : Memory(bytes.data(), bytes.size(), XFER_HOST) {}

  void commit(size_t /*offset*/, size_t /*bytes*/) override {}
  void decommit(size_t /*offset*/, size_t /*bytes*/) override {}
  int handle() const override { return -1; }

  std::unique_ptr<std::byte[]> block;  // NOLINT(*-c-arrays): set if it owns the memory.
};

/// For a StagingPool: host blocks that cost no system call. Device blocks are the device's own.
inline std::unique_ptr<impl::Memory> reserve_plain(int device, size_t bytes) {
  if (device != XFER_HOST) return impl::find_device(device).reserve(bytes);
  // NOLINTNEXTLINE(*-c-arrays)
  auto block = std::make_unique_for_overwrite<std::byte[]>(bytes);
  auto memory = std::make_unique<PlainMemory>(std::span(block.get(), bytes));
  memory->block = std::move(block);
  return memory;
}

}  // namespace xfer::test
