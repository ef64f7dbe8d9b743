#pragma once

#include <string>

#include "quant/format.h"

namespace xfer::impl {

/// How floats are quantized, but for what differs from call to call.
struct Compression {
  /// Throws unless `how` is valid.
  static Compression checked(const xfer_compression* how);

  bool is_on() const { return format.is_quantized(); }

  Encoding format;
  bool is_stochastic = false;
  bool follows_ocp = false;
  bool rotates = false;

  bool operator==(const Compression&) const = default;
};

/// "mxfp4, stochastic, rotated".
std::string describe(const Compression& compression);

/// What tells apart the random numbers of one seed's users.
uint64_t random_key(uint64_t seed, uint64_t user);

}  // namespace xfer::impl
