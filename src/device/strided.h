#pragma once

#include <xfer/xfer.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "quant/kernels.h"

namespace xfer::impl {

/// Copies or adds a grid of runs of bytes, once for each row. That is a tile of a strided tensor
/// (one row), an index_put or an index_select (a row for each index), or a list of equal pieces (no
/// axes). Strides and offsets are in bytes, of any alignment and sign.
///
/// What is read and what is written are apart. Two rows' destinations are either the same or
/// apart, and so are a grid's runs' sources; a grid's destinations are apart. Rows that have the
/// same destination take effect in their order.
struct StridedJob {
  static constexpr size_t kMaxAxes = 8;

  struct Axis {
    uint64_t count = 1;
    int64_t to_stride = 0;
    int64_t from_stride = 0;
  };

  struct Row {
    int64_t to = 0;
    int64_t from = 0;
  };

  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  uint64_t run = 0;
  std::span<const Axis> axes;  ///< Outermost first. This and `rows` are in host memory.
  std::span<const Row> rows;
  /// A plain type: each element becomes the sum of itself and its source, as reduce() gives it.
  std::optional<xfer_dtype> added_as;
  Stores stores = Stores::kCached;
};

/// Runs it on host memory.
void run_strided(const Kernels& kernels, const StridedJob& job);

}  // namespace xfer::impl
