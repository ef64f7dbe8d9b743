#pragma once

#include <span>

#include "device/device.h"

namespace xfer::test {

/// Host memory of the test's own, which passes for the library's.
class PlainMemory final : public impl::Memory {
 public:
  explicit PlainMemory(std::span<std::byte> bytes)
      : Memory(bytes.data(), bytes.size(), XFER_HOST) {}

  void commit(size_t /*offset*/, size_t /*bytes*/) override {}
  void decommit(size_t /*offset*/, size_t /*bytes*/) override {}
  int handle() const override { return -1; }
};

}  // namespace xfer::test
