#pragma once

#include <string>

#include "quant/format.h"

namespace xfer::impl {

/// The settings of a quantization, without those that differ from call to call.
struct Compression {
  /// Throws unless `how` is valid.
  static Compression checked(const xfer_compression* how);

  bool is_on() const { return format.is_quantized(); }
  Compression on_wire() const { return {format.on_wire(), is_stochastic, follows_ocp, rotates}; }

  Encoding format;
  bool is_stochastic = false;
  bool follows_ocp = false;
  bool rotates = false;

  bool operator==(const Compression&) const = default;
};

/// For example, "mxfp4, stochastic, rotated".
std::string describe(const Compression& compression);

/// Derives a separate key of random numbers for each user of one seed.
uint64_t random_key(uint64_t seed, uint64_t user);

}  // namespace xfer::impl
