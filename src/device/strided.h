#pragma once

#include <xfer/xfer.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "quant/row_jobs.h"

namespace xfer::impl {

/// A strided copy or add: for each row, it processes a grid of contiguous runs of bytes. This
/// covers a tile of a strided tensor (one row), index_put and index_select (one row per index), and
/// a list of equal pieces (no axes). Strides and offsets are in bytes, with any alignment and sign.
///
/// Sources do not overlap destinations. The destinations of two rows are identical or disjoint, and
/// so are the sources of two runs of a grid. The destinations within a grid are disjoint. Rows with
/// the same destination take effect in order.
struct StridedJob {
  static constexpr size_t kMaxAxes = 8;

  struct Axis {
    uint64_t count = 1;
    int64_t to_stride = 0;
    int64_t from_stride = 0;
  };

  using Row = RowOffsets;

  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  uint64_t run = 0;
  std::span<const Axis> axes;  ///< Outermost first. This and `rows` are in host memory.
  std::span<const Row> rows;
  /// If set, the source is added to the destination as this plain type, with reduce()'s arithmetic.
  std::optional<xfer_dtype> added_as;
  Stores stores = Stores::kCached;
  /// It is a copy without axes, and no two rows have the same destination.
  bool is_row_copy = false;
};

/// Runs the job on host memory.
void run_strided(const Kernels& kernels, const StridedJob& job);

}  // namespace xfer::impl
