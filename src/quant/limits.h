#pragma once

#include <xfer/xfer.h>

#include <algorithm>
#include <bit>
#include <limits>

namespace xfer::impl {

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

/// The largest finite value of `type`, which is fp32, fp16 or bf16.
constexpr float largest_of(xfer_dtype type) {
  if (type == XFER_FP16) return 65504;
  return std::bit_cast<float>(type == XFER_BF16 ? 0x7f7f0000 : 0x7f7fffff);
}

/// The largest fp32 that is finite once rounded to `type`.
constexpr float limit_of(xfer_dtype type) {
  if (type == XFER_FP32) return largest_of(type);
  return std::bit_cast<float>(type == XFER_BF16 ? 0x7f7f7fff : 0x477fefff);
}

/// NVFP4's tensor scale, for a tensor whose `largest` magnitude is finite. The floor keeps its
/// product with every group scale normal.
constexpr float tensor_scale_for(float largest) {
  return largest == 0 ? 0 : std::max(largest / (448.0F * 6), 0x1p-117F);
}

}  // namespace xfer::impl
