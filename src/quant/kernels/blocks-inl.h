// A block of fp32 values in registers, and the ways to store it. Compiled once for each
// instruction set.

#if defined(XFER_QUANT_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef XFER_QUANT_BLOCKS_INL_H
#undef XFER_QUANT_BLOCKS_INL_H
#else
#define XFER_QUANT_BLOCKS_INL_H
#endif

#include "quant/kernels/codecs-inl.h"

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "core/cpu.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {

// The fallback targets get compact code, because their speed is not worth the compile time.
#undef XFER_BLOCK_INLINE
#if HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_EMU128
inline constexpr bool kIsFallback = true;
#define XFER_BLOCK_INLINE inline HWY_NOINLINE
#else
inline constexpr bool kIsFallback = false;
#define XFER_BLOCK_INLINE HWY_INLINE
#endif

inline constexpr size_t kPairs = kBlock / kPairLanes;
using Block = std::array<Pair, kPairs>;

template <class Step, size_t... kIndex>
HWY_INLINE void unrolled(Step step, std::index_sequence<kIndex...> /*indices*/) {
  (step(kIndex), ...);
}

/// Calls `step` with 0 to kPairs - 1. GCC keeps a Block in registers only if there is no loop.
template <class Step>
HWY_INLINE void for_each_pair(Step step) {
  if constexpr (kIsFallback) {
    for (size_t i = 0; i < kPairs; ++i) step(i);
  } else {
    unrolled(step, std::make_index_sequence<kPairs>());
  }
}

#undef XFER_STEP
#define XFER_STEP HWY_ATTR __attribute__((always_inline))

inline constexpr std::array<float, 256> kE8m0 = [] {
  std::array<float, 256> values{};
  for (uint32_t code = 1; code < 255; ++code) values[code] = std::bit_cast<float>(code << 23);
  values[0] = 0x1p-127F;
  values[255] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

inline constexpr std::array<float, 256> kE4m3 = [] {
  std::array<float, 256> values{};
  for (uint32_t code = 0; code < 127; ++code) {
    values[code] = code < 8 ? static_cast<float>(code) * 0x1p-9F
                            : std::bit_cast<float>((code + (120 << 3)) << 20);
    values[code + 128] = -values[code];
  }
  values[127] = values[255] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

HWY_INLINE float read_scale(const std::byte* scales, size_t group, bool e8m0) {
  if (e8m0) return kE8m0[std::to_integer<uint8_t>(scales[group])];
  float scale = 0;
  std::memcpy(&scale, scales + (group * sizeof scale), sizeof scale);
  return scale;
}

// A Block is never default-constructed: GCC would compile that constructor for the wrong target.
template <class Decoder, size_t... kIndex>
HWY_INLINE Block decode_pairs(const Decoder& decode, const std::byte* from,
                              std::index_sequence<kIndex...> /*indices*/) {
  return {decode(from + (kIndex * kPairLanes * Decoder::kBits / 8))...};
}

template <class Decoder>
XFER_BLOCK_INLINE Block decode_block(const Decoder& decode, const std::byte* from) {
  return decode_pairs(decode, from, std::make_index_sequence<kPairs>());
}

XFER_BLOCK_INLINE void scale_block(Block& block, hn::Vec<Floats> scale) {
  for_each_pair([&](size_t i) XFER_STEP {
    block[i] = {hn::Mul(block[i].low, scale), hn::Mul(block[i].high, scale)};
  });
}

/// With one scale for each half of the block.
XFER_BLOCK_INLINE void scale_block(Block& block, hn::Vec<Floats> first, hn::Vec<Floats> second) {
  for_each_pair([&](size_t i) XFER_STEP {
    block[i] = {hn::Mul(block[i].low, 2 * i < kPairs ? first : second),
                hn::Mul(block[i].high, (2 * i) + 1 < kPairs ? first : second)};
  });
}

template <xfer_op kOp>
XFER_BLOCK_INLINE void fold_block(Block& total, const Block& terms) {
  for_each_pair([&](size_t i) XFER_STEP {
    total[i] = {combine<kOp>(total[i].low, terms[i].low),
                combine<kOp>(total[i].high, terms[i].high)};
  });
}

/// Rounds blocks to the output's type and stores them one after another.
///
/// It tests the type and the kind of store for each block. Those branches are always predicted,
/// whereas a kernel for each combination would multiply the code by six.
class BlockWriter {
 public:
  explicit BlockWriter(const BlockJob& job)
      : to_(job.output),
        type_(job.reduction.output),
        stream_(job.stream),
        is_usual_(type_ == XFER_FP32 && !stream_),
        prefetches_(is_usual_ && job.end - job.first >= kLongRun && has_slow_streaming_stores()) {}

  /// Prefetches the output, because a store that misses this core's cache stalls later stores. It
  /// pays where large outputs cannot be streamed, and costs up to a tenth on Zen 3.
  template <size_t kBlocks>
  HWY_INLINE void prefetch(size_t blocks_left) const {
    constexpr size_t kBlockBytes = kBlock * sizeof(float);
    if (prefetches_) {
      prefetch_ahead<kBlocks * kBlockBytes, 4 * kPrefetchDistance>(to_, blocks_left * kBlockBytes);
    }
  }

  /// Any NaN in the block must be the canonical one.
  XFER_BLOCK_INLINE void write(const Block& block) {
    if (!kIsFallback && HWY_LIKELY(is_usual_)) {
      write_fp32(block, false);
    } else if (type_ == XFER_FP32) {
      write_fp32(block, stream_);
    } else if (type_ == XFER_BF16) {
      for_each_pair([&](size_t i) XFER_STEP { append(to_bf16(block[i]), stream_); });
    } else {
      for_each_pair([&](size_t i) XFER_STEP { append(to_fp16(block[i]), stream_); });
    }
  }

 private:
  /// In blocks. A shorter output is likely to be in the cache.
  static constexpr size_t kLongRun = 2048;

  template <class V>
  HWY_INLINE void append(V value, bool stream) {
    store(value, to_, stream);
    to_ += kLanes * sizeof(float);
  }

  HWY_INLINE void write_fp32(const Block& block, bool stream) {
    for_each_pair([&](size_t i) XFER_STEP {
      append(block[i].low, stream);
      append(block[i].high, stream);
    });
  }

  std::byte* to_;
  xfer_dtype type_;
  bool stream_;
  bool is_usual_;
  bool prefetches_;
};

}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
