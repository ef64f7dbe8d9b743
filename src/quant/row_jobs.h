#pragma once

// Jobs on lists of rows, for the dispatch and combine of a mixture of experts. The lists are in
// host memory. A quantized row is its elements and then its scales. Offsets are in bytes.

#include <cstddef>
#include <cstdint>
#include <span>

#include "quant/kernels.h"

namespace xfer::impl {

struct RowOffsets {
  int64_t to = 0;
  int64_t from = 0;
};

/// Quantizes scattered rows into consecutive ones.
struct RowEncodeJob {
  struct Row {
    uint64_t offset = 0;  ///< In the input.
    uint64_t first = 0;   ///< As in EncodeJob.
  };

  /// The job for the row at offset 0, into the first row of the output. It has no residual, and its
  /// format has no single tensor scale.
  EncodeJob origin;
  std::span<const Row> rows;

  size_t output_stride() const { return origin.how.format.bytes(origin.count); }
};

/// Decodes rows, multiplies each by its weight and adds them, in fp32 and in order.
struct RowSumJob {
  /// The most that a GPU's kernel can be given.
  static constexpr size_t kMaxSourcesOnDevice = 15;

  struct Term {
    uint64_t offset = 0;
    uint32_t source = 0;
    uint32_t weight = 0;  ///< An index into `weights`.
  };

  struct Sum {
    uint64_t offset = 0;  ///< In the output.
    uint32_t first_term = 0;
    uint32_t terms = 0;  ///< The sum of none is +0.
  };

  Encoding input;
  uint64_t width = 0;
  std::span<const std::byte* const> sources;
  std::span<const Term> terms;
  std::span<const Sum> sums;           ///< Their terms are in their order.
  const std::byte* weights = nullptr;  ///< In fp32. Null if the terms are added as they are.
  std::byte* output = nullptr;
  xfer_dtype output_type = XFER_FP32;
  Stores stores = Stores::kCached;
  bool is_rotated = false;
  xfer_dtype clipped_to = XFER_FP32;  ///< Bounds each term that is rotated back.
};

}  // namespace xfer::impl
