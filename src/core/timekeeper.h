#pragma once

#include <cstdint>

#include "core/doorbell.h"

namespace xfer::impl {

/// A caller's clock, and its ways of letting time pass. A simulator has its own.
class Timekeeper {
 public:
  static Timekeeper& of_system();

  virtual Time now() = 0;
  virtual void yield() = 0;
  /// As Doorbell::sleep().
  virtual void sleep(Doorbell& doorbell, uint32_t ticket, Duration limit) = 0;

 protected:
  ~Timekeeper() = default;
};

}  // namespace xfer::impl
