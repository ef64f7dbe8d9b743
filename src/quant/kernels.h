#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/compute_pool.h"
#include "core/settings.h"
#include "quant/average.h"
#include "quant/compression.h"

namespace xfer::impl {

/// One operand of a reduction. Both pointers are at the start of a group, or of an NVFP4 tensor.
struct Source {
  const std::byte* elements = nullptr;
  const std::byte* scales = nullptr;
};

/// What a reduction computes. If the input is quantized or a float type of up to 32 bits, the
/// output is a float type of up to 32 bits. Otherwise the output has the input's type.
struct Reduction {
  Encoding input;
  xfer_dtype output = XFER_UINT8;
  xfer_op op = XFER_SUM;

  bool operator==(const Reduction&) const = default;
};

/// Streaming (non-temporal) stores bypass the cache. They are faster if the output would not fit
/// it.
enum class Stores : uint8_t { kCached, kStreaming };

/// An integer average needs a sum wider than any type, so it cannot produce partial results and
/// must take all sources at once.
inline bool is_integer_average(const Reduction& reduction) {
  return reduction.op == XFER_AVG && is_plain_integer(reduction.output);
}

/// One reduction with its operands.
struct ReduceJob {
  Reduction reduction;
  std::span<const Source> sources;  ///< Reduced in this order.
  uint64_t skip = 0;                ///< Leading elements of the sources to ignore.
  uint64_t count = 0;
  std::byte* output = nullptr;  ///< May alias a plain source's elements.
  Stores stores = Stores::kCached;
  /// Set for one step of an average that takes several. The default averages the sources.
  std::optional<Average> average;
  /// The quantized sources are rotated, and the output is not. `skip` must be 0.
  bool is_rotated = false;
  /// For rotated sources, or an average of quantized ones: clips finite results to this type's
  /// range.
  std::optional<xfer_dtype> clipped_to;
  /// The reduction of earlier operands, which the sources continue, or null. It is fp32 for
  /// narrower floats, and an average's factor is already in it. `skip` must be 0.
  const std::byte* partial = nullptr;

  /// The job for `length` elements of the sources from `start` on, which begins a group. Both count
  /// the skipped elements. Its sources are kept in `storage`.
  ReduceJob part(uint64_t start, uint64_t length, std::vector<Source>& storage) const;
};

/// The type in which partial results are held.
inline xfer_dtype partial_type_of(const Reduction& reduction) {
  const bool is_half = reduction.output == XFER_FP16 || reduction.output == XFER_BF16;
  return is_half ? XFER_FP32 : reduction.output;
}

/// For ops other than XFER_AVG, the factor and the divisor are 1.
inline Average average_of(const ReduceJob& job) {
  if (job.reduction.op != XFER_AVG) return {};
  return job.average ? *job.average : Average::of(job.sources.size(), job.reduction.output);
}

/// One quantization with its operands, and optionally error feedback.
struct EncodeJob {
  Compression how;  ///< If it is off, only the residual is written.
  xfer_dtype type = XFER_FP32;
  const std::byte* input = nullptr;  ///< At the start of a group.
  uint64_t count = 0;
  std::byte* elements = nullptr;
  std::byte* scales = nullptr;
  /// Values within this type's range decode to values within it. A group of fp32 input that exceeds
  /// the range is not clipped.
  xfer_dtype decoded_type = XFER_FP32;
  bool is_result = false;  ///< The input is the result of a reduction.

  // Stochastic rounding depends only on these two and on the element's index in the job.
  uint64_t key = 0;
  uint64_t first = 0;

  /// The error-feedback residual in fp32, or null. It is added to the input and then replaced by
  /// the quantization error. With `is_result`, the error times `weight` is added to it instead.
  std::byte* residual = nullptr;
  float weight = 1;
  bool counts_rounding = false;  ///< The error includes the rounding to `decoded_type`.
  /// If the input is a partial sum of an average, that average's factor. The residual is multiplied
  /// by it before being added to the input.
  float factor = 1;

  /// If the array has one tensor scale: its value, once the first pass has found it.
  float tensor_scale = 0;

  /// The job for at most `most` elements from `start` on, which begins a group or a span.
  EncodeJob part(uint64_t start, uint64_t most) const;
};

struct BlockJob;
struct CodecKernels;
struct RowEncodeJob;
struct RowOffsets;
struct RowSumJob;

/// The CPU kernels for one instruction set. They accept any alignment, and touch no byte outside
/// their operands. A large job is split among the compute threads, and gives the same bits.
class Kernels {
 public:
  /// Throws if this CPU lacks `level`.
  explicit Kernels(Simd level = Simd::kAuto, int threads = 1);
  explicit Kernels(const Settings& settings) : Kernels(settings.simd, allowed_threads(settings)) {}

  /// The levels that this CPU supports, widest first.
  static std::vector<Simd> supported();

  Simd level() const { return level_; }
  int threads() const { return threads_with_cores(allowed_threads_); }

  /// Decodes and reduces all sources in one pass, whatever the thread's floating-point mode.
  void reduce(const ReduceJob& job) const {
    may_split(job.count * sizeof(float)) ? split_reduce(job) : reduce_here(job);
  }

  void encode(const EncodeJob& job) const {
    job.how.format.has_one_tensor_scale() ? encode_in_two_passes(job) : encode_in_one_pass(job);
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes,
            Stores stores = Stores::kCached) const {
    may_split(bytes) ? split_copy(to, from, bytes, stores) : copy_(to, from, bytes, stores);
  }

  // See row_jobs.h.
  /// Copies `bytes` for each row. No two rows have the same destination.
  void copy_rows(std::byte* to, const std::byte* from, std::span<const RowOffsets> rows,
                 size_t bytes, Stores stores) const;
  void encode_rows(const RowEncodeJob& job) const;
  void sum_rows(const RowSumJob& job) const;

 private:
  /// Handing a piece to another thread costs about a tenth of the time for this many bytes.
  static constexpr size_t kSmallestPiece = 32 * kKiB;

  // See splitting.cc.
  bool may_split(size_t bytes) const { return bytes >= 2 * kSmallestPiece && allowed_threads_ > 1; }
  template <class Run>
  void split(uint64_t count, size_t bytes, Run run) const;
  void split_reduce(const ReduceJob& job) const;
  void split_encode(const EncodeJob& job) const;
  void encode_in_one_pass(const EncodeJob& job) const {
    may_split(job.count * sizeof(float)) ? split_encode(job) : encode_here(job);
  }
  void encode_in_two_passes(EncodeJob job) const;
  void split_copy(std::byte* to, const std::byte* from, size_t bytes, Stores stores) const;

  template <class Row, class Run>
  void split_rows(std::span<const Row> rows, size_t bytes, Run run) const;

  void sum_row(const RowSumJob& job, size_t offset, size_t first_term, size_t terms) const;
  void reduce_here(const ReduceJob& job) const;
  void encode_here(const EncodeJob& job) const;
  void reduce_by_tiles(BlockJob job) const;
  /// `weights` multiply the sources of a sum of floats, if they are given.
  void reduce_at_once(const ReduceJob& job, const float* weights = nullptr) const;

  // These take several passes, over slabs that stay in the L1 cache. See slabs.cc.
  void reduce_by_slabs(const ReduceJob& job) const;
  const std::byte* load_slab(const EncodeJob& job) const;
  const std::byte* rotate_slab(const EncodeJob& job, const std::byte* values) const;
  void encode_slab(const EncodeJob& job) const;
  void encode_groups_of_slab(const EncodeJob& job, const std::byte* values) const;
  void encode_spans_of_slab(const EncodeJob& job, const std::byte* values) const;
  /// The largest magnitude in the finite groups that an NVFP4 job encodes.
  float largest_magnitude(const EncodeJob& job) const;
  void feed_back(const EncodeJob& job, Source codes) const;
  void convert(Source source, const Encoding& from, std::byte* to, xfer_dtype type,
               uint64_t count) const;

  Simd level_;
  int allowed_threads_;
  size_t (*reduce_ordinary_)(const BlockJob&);
  void (*reduce_to_float_)(const BlockJob&);
  void (*reduce_in_type_)(const BlockJob&);
  void (*copy_)(std::byte*, const std::byte*, size_t, Stores);
  const CodecKernels* codec_;
};

}  // namespace xfer::impl
