#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/settings.h"
#include "quant/format.h"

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

struct ReduceJob {
  Reduction reduction;
  std::span<const Source> sources;  ///< Reduced in this order.
  uint32_t skip = 0;                ///< Elements that the sources hold before the first wanted one.
  uint64_t count = 0;
  std::byte* output = nullptr;  ///< May be a plain source's own elements.
  Stores stores = Stores::kCached;
  size_t terms = 0;  ///< What an average divides by, if the sources are partial sums.
};

struct BlockJob;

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

  void copy(std::byte* to, const std::byte* from, size_t bytes,
            Stores stores = Stores::kCached) const {
    copy_(to, from, bytes, stores);
  }

 private:
  void reduce_by_tiles(BlockJob job) const;

  Simd level_;
  size_t (*sum_ordinary_)(const BlockJob&);
  void (*reduce_to_float_)(const BlockJob&);
  void (*reduce_in_type_)(const BlockJob&);
  void (*copy_)(std::byte*, const std::byte*, size_t, Stores);
};

}  // namespace xfer::impl
