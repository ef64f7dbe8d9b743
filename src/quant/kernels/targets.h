#pragma once

// Definitions shared by the per-instruction-set sources. Include it before any Highway header.

// Only targets with a vector size known at compile time, so that kernels can keep arrays of
// vectors.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128))
#define HWY_COMPILE_ALL_ATTAINABLE
// Highway disables its portable vectors on GCC 12.2 because of a bug in the vectorizer. These
// sources are compiled with the vectorizer off.
#define HWY_BROKEN_EMU128 0  // NOLINT(modernize-macro-to-enum)

#include <array>
#include <utility>

#include "quant/kernels.h"

namespace xfer::impl {

/// Kernels work on whole blocks. Each lies within one group, or is two groups of NVFP4.
inline constexpr size_t kBlock = kSmallGroup;

/// A tile is as many blocks as the larger group has.
inline constexpr size_t kTileBlocks = kLargeGroup / kBlock;

/// The addresses of the tensor scale and of the two group scales of an NVFP4 block.
inline std::pair<const std::byte*, const std::byte*> nvfp4_scales_at(const std::byte* scales,
                                                                     const Encoding& encoding,
                                                                     size_t block) {
  constexpr size_t kSpanBlocks = kTensorSpan / kBlock;
  const size_t span = encoding.has_spans ? block / kSpanBlocks : 0;
  const std::byte* const tensor = scales + (span * kSpanScaleBytes);
  return {tensor, tensor + kTensorScaleBytes + (2 * (block - (span * kSpanBlocks)))};
}

/// A reduction of whole blocks, as the kernels take it.
struct BlockJob {
  Reduction reduction;
  std::span<const Source> sources;
  size_t first = 0;  ///< Blocks, counted from the sources' start.
  size_t end = 0;
  std::byte* output = nullptr;  ///< Where block `first` goes.
  bool stream = false;          ///< Needs `output` 16-byte aligned, and a FlushStream() after.
  Average average;
  const std::byte* partial = nullptr;  ///< As in ReduceJob. It starts where the sources do.
  const float* weights = nullptr;      ///< For a sum of floats: a factor for each source.
};

using BlockKernel = void (*)(const BlockJob&);
/// Starts at a tile, reduces as many tiles as it can, and returns the block at which it stopped.
using TileKernel = size_t (*)(const BlockJob&);
using CopyKernel = void (*)(std::byte* to, const std::byte* from, size_t bytes, Stores stores);

/// An encoding of whole groups, as the kernels take it.
struct GroupJob {
  Compression how;
  xfer_dtype type = XFER_FP32;
  const std::byte* input = nullptr;
  size_t groups = 0;
  std::byte* elements = nullptr;
  std::byte* scales = nullptr;
  float limit = 0;            ///< No code may decode to a larger magnitude.
  bool may_overflow = false;  ///< Exempts from `limit` a group whose input exceeds it.
  uint64_t key = 0;
  uint32_t first = 0;

  // Error feedback, as in EncodeJob.
  std::byte* residual = nullptr;
  bool is_result = false;
  float weight = 1;
  float factor = 1;
  float input_limit = 0;  ///< Clips the input plus its residual.
};

/// The largest magnitude of each NVFP4 group of a span, as bits. They order like the magnitudes,
/// with NaN highest.
using SpanMaxima = std::array<int32_t, kTensorSpan / kNvfp4Group>;

/// An encoding of one span into NVFP4.
struct SpanJob {
  /// Its input is fp32. It has no error feedback, and `groups` counts those that are rotated, and
  /// so are exempt from `limit`.
  GroupJob groups;
  const SpanMaxima* maxima = nullptr;
  float tensor_scale = 0;
};

/// The kernels for quantization and error feedback. Except in encode(), all arrays are fp32. The
/// last three kernels take whole blocks.
struct CodecKernels {
  void (*encode)(const GroupJob& job);
  /// Returns the largest of the finite maxima.
  float (*measure_span)(const std::byte* values, SpanMaxima& maxima);
  void (*encode_span)(const SpanJob& job);
  /// On whole groups.
  void (*rotate)(std::byte* to, const std::byte* from, size_t count, uint32_t group);
  /// Clips results, including those that overflow from finite values, to `limit`, which may be
  /// infinite.
  void (*rotate_back)(std::byte* values, size_t count, uint32_t group, float limit);
  /// values /= divisor, and values += factor * residual. Both clip as rotate_back does.
  void (*divide)(std::byte* values, float divisor, size_t count, float limit);
  void (*add)(std::byte* values, const std::byte* residual, float factor, size_t count,
              float limit);
  /// residual += weight * (exact - decoded), or 0 if that is not finite.
  void (*add_error)(std::byte* residual, const std::byte* exact, const std::byte* decoded,
                    size_t count, float weight);
};

const CodecKernels* codec_for(Simd level);

/// For fp16, bf16, fp32 and quantized input. An average of quantized input is left undivided.
BlockKernel reduce_to_float_for(Simd level);
/// For the integers and fp64.
BlockKernel reduce_in_type_for(Simd level);
/// The kernel for jobs that satisfy has_shortcut(). Null for the levels that have none.
TileKernel reduce_ordinary_for(Simd level);
bool has_shortcut(const Reduction& reduction);
CopyKernel copy_for(Simd level);

template <class Kernel>
Kernel pick(Simd level, Kernel avx512, Kernel avx2, Kernel sse4, Kernel neon, Kernel portable) {
  switch (level) {
    case Simd::kAvx512: return avx512;
    case Simd::kAvx2: return avx2;
    case Simd::kSse4: return sse4;
    case Simd::kNeon: return neon;
    default: return portable;
  }
}

}  // namespace xfer::impl

// Avoids Highway's dispatch, which keeps its choice in a global that the application may share.
#define XFER_PICK(Kernel, level, name)                                                     \
  pick<Kernel>(level, HWY_CHOOSE_AVX3(name), HWY_CHOOSE_AVX2(name), HWY_CHOOSE_SSE4(name), \
               HWY_CHOOSE_NEON(name), HWY_CHOOSE_FALLBACK(name))
