#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/settings.h"
#include "quant/average.h"
#include "quant/compression.h"

namespace xfer::impl {

/// One operand of a reduction. Both pointers are at the start of a group.
struct Source {
  const std::byte* elements = nullptr;
  const std::byte* scales = nullptr;
};

/// What a reduction computes. The output is a float type of up to 32 bits if the input is one or
/// is quantized, and otherwise the input's own type.
struct Reduction {
  Encoding input;
  xfer_dtype output = XFER_UINT8;
  xfer_op op = XFER_SUM;

  bool operator==(const Reduction&) const = default;
};

/// Streaming stores bypass the cache, which pays for an output that would not fit it.
enum class Stores : uint8_t { kCached, kStreaming };

/// Its sum is wider than any type, so it has no partial results, and takes all sources at once.
inline bool is_integer_average(const Reduction& reduction) {
  return reduction.op == XFER_AVG && is_plain_integer(reduction.output);
}

struct ReduceJob {
  Reduction reduction;
  std::span<const Source> sources;  ///< Reduced in this order.
  uint32_t skip = 0;                ///< Elements that the sources hold before the first wanted one.
  uint64_t count = 0;
  std::byte* output = nullptr;  ///< May be a plain source's own elements.
  Stores stores = Stores::kCached;
  /// For one step of an average that takes several. By default it is that of the sources.
  std::optional<Average> average;
  bool is_rotated = false;  ///< The quantized sources are, and the output is not. Needs no skip.
  /// If that is so, or for their average: finite results are clipped to the range of this type.
  std::optional<xfer_dtype> clipped_to;
};

/// Its factor and divisor are 1 for the other ops.
inline Average average_of(const ReduceJob& job) {
  if (job.reduction.op != XFER_AVG) return {};
  return job.average ? *job.average : Average::of(job.sources.size(), job.reduction.output);
}

struct EncodeJob {
  Compression how;  ///< If it is not on, nothing but the residual is written.
  xfer_dtype type = XFER_FP32;
  const std::byte* input = nullptr;  ///< At the start of a group.
  uint64_t count = 0;
  std::byte* elements = nullptr;
  std::byte* scales = nullptr;
  /// Values within its range stay so. A group of fp32 input that lies beyond it is left as it is.
  xfer_dtype decoded_type = XFER_FP32;
  bool is_result = false;  ///< Of a reduction.

  // Stochastic rounding draws on these and on the element's place in the job alone.
  uint64_t key = 0;
  uint64_t first = 0;

  /// Null, or fp32. It is added to the input, and replaced by the error. That of a result is added
  /// to it instead, times `weight`.
  std::byte* residual = nullptr;
  float weight = 1;
  bool counts_rounding = false;  ///< The error includes that of rounding to `decoded_type`.
  /// The factor of an average, if the input is one of its partial sums. The residual is added to
  /// the input times this.
  float factor = 1;
};

struct BlockJob;
struct CodecKernels;

/// The host's kernels for one instruction set. They take any alignment, and touch no byte outside
/// their operands.
class Kernels {
 public:
  /// Throws if this processor lacks `level`.
  explicit Kernels(Simd level = Simd::kAuto);

  /// The levels that this processor has, widest first.
  static std::vector<Simd> supported();

  Simd level() const { return level_; }

  /// Decodes and reduces all sources in one pass, whatever the thread's floating-point mode.
  void reduce(const ReduceJob& job) const;

  void encode(const EncodeJob& job) const;

  void copy(std::byte* to, const std::byte* from, size_t bytes,
            Stores stores = Stores::kCached) const {
    copy_(to, from, bytes, stores);
  }

 private:
  void reduce_by_tiles(BlockJob job) const;
  void reduce_at_once(const ReduceJob& job) const;

  // These take several passes, over slabs that stay in the first cache. See slabs.cc.
  void reduce_by_slabs(const ReduceJob& job) const;
  void encode_slab(const EncodeJob& job) const;
  void feed_back(const EncodeJob& job) const;
  void convert(Source source, const Encoding& from, std::byte* to, xfer_dtype type,
               uint64_t count) const;

  Simd level_;
  size_t (*sum_ordinary_)(const BlockJob&);
  void (*reduce_to_float_)(const BlockJob&);
  void (*reduce_in_type_)(const BlockJob&);
  void (*copy_)(std::byte*, const std::byte*, size_t, Stores);
  const CodecKernels* codec_;
};

}  // namespace xfer::impl
