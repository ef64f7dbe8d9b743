#pragma once

// From the library's own descriptions of formats to those of its interface.

#include <xfer/xfer.hpp>

#include "quant/compression.h"

namespace xfer::bench {

inline xfer_quant format_of(const impl::Encoding& input) {
  return {input.element, input.scale, input.group};
}

inline Compression options_of(const impl::Compression& compression) {
  Compression how(format_of(compression.format));
  if (compression.is_stochastic) how = how.stochastic(1);
  return compression.rotates ? how.rotated() : how;
}

}  // namespace xfer::bench
