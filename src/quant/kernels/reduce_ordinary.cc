// A fast path for quantized sources in the named formats. With so little work for each block, the
// general kernel spends half its time on loops and on checking for NaN.
//
// This kernel works on tiles of 128 elements, and first checks that a tile is ordinary: its codes
// are finite, and its scales are small enough that no term overflows. Then no NaN can arise. It
// gives the same bits as the general kernel, and stops at the first tile that is not ordinary.

#include "quant/kernels/targets.h"

#include <algorithm>

#include "core/cpu.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/kernels/reduce_ordinary.cc"
#include <hwy/foreach_target.h>

#include "quant/kernels/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {
namespace {

/// No element reaches 2^16, so terms stay under 2^127.
constexpr int kLargestScaleExponent = 110;

/// The blocks that are reduced at a time. Their totals must fit in half of the registers.
constexpr size_t kRunBlocks = kLanes == 16 ? 4 : 2;

template <class Decoder>
constexpr bool kIsInteger = std::is_same_v<Decoder, Int8>;

template <class Decoder>
constexpr bool kIsHif8 = std::is_base_of_v<Hif8, Decoder>;

/// Reads the sources. `kMx` selects groups of 32 with e8m0 scales, instead of 128 with fp32 scales.
template <xfer_op kOp, bool kMx, class Decoder>
struct TileReader {
  static constexpr size_t kBlockBytes = kBlock * Decoder::kBits / 8;
  static constexpr size_t kTileBytes = kTileBlocks * kBlockBytes;
  /// An integer times a positive scale is never -0, so a plain maximum or minimum is exact.
  static constexpr bool kAvoidsNegativeZero = kOp != XFER_SUM && kIsInteger<Decoder>;

  static HWY_INLINE bool has_ordinary_scales(const Source& source, size_t tile) {
    // In both layouts, a tile's scales take one byte per block.
    uint32_t scale_bits = 0;
    std::memcpy(&scale_bits, source.scales + tile, sizeof scale_bits);
    constexpr uint32_t kLargestCode = 127 + kLargestScaleExponent;
    if constexpr (kMx) {
      // A byte exceeds kLargestCode if its top bit is set and its low bits carry in this addition.
      constexpr uint32_t kEach = 0x01010101;
      const uint32_t carried = (scale_bits & (0x7f * kEach)) + ((0xff - kLargestCode) * kEach);
      return (scale_bits & carried & (0x80 * kEach)) == 0;
    } else if constexpr (kAvoidsNegativeZero) {
      return scale_bits - 1 < kLargestCode << 23;
    } else {
      return scale_bits << 1 >> 24 <= kLargestCode;
    }
  }

  /// Maps the codes to bytes that exceed kLimit only for those that are not finite.
  static HWY_INLINE hn::Vec<Bytes> rank_of(hn::Vec<Bytes> codes) {
    const auto magnitudes = hn::Or(codes, hn::Set(Bytes(), 0x80));
    if constexpr (kIsHif8<Decoder>) {
      return hn::Max(hn::Xor(codes, hn::Set(Bytes(), 0xff ^ Hif8::kNan)),
                     hn::Xor(magnitudes, hn::Set(Bytes(), 0x7f ^ Hif8::kInfinity)));
    } else {
      return magnitudes;
    }
  }
  static constexpr uint8_t kLimit = [] {
    if constexpr (kIsHif8<Decoder>) {
      return 0xfe;
    } else {
      return 0x80 | Decoder::kLargestFinite;
    }
  }();

  /// Whether the tile that starts at block `tile` is ordinary in all sources.
  static HWY_INLINE bool is_ordinary(std::span<const Source> sources, size_t tile, size_t end) {
    const auto limit = hn::Set(Bytes(), kLimit);
    auto greatest = limit;
    for (const Source& source : sources) {
      const std::byte* const from = source.elements + (tile * kBlockBytes);
      prefetch_ahead<kTileBytes>(from, (end - tile) * kBlockBytes);
      if (HWY_UNLIKELY(!has_ordinary_scales(source, tile))) return false;
      if constexpr (kLimit < 0xff) {
#pragma GCC unroll 8
        for (size_t at = 0; at < kTileBytes; at += hn::MaxLanes(Bytes())) {
          greatest = hn::Max(greatest, rank_of(load(Bytes(), from + at)));
        }
      }
    }
    return kLimit == 0xff || hn::AllTrue(Bytes(), hn::Eq(greatest, limit));
  }

  HWY_INLINE hn::Vec<Floats> scale_of(const Source& source, size_t block) const {
    const auto own =
        hn::Set(Floats(), read_scale(source.scales, kMx ? block : block / kTileBlocks, kMx));
    const auto scale = kAverages ? hn::Mul(own, hn::Set(Floats(), factor)) : own;
    return Decoder::kFactor == 1 ? scale : hn::Mul(scale, hn::Set(Floats(), Decoder::kFactor));
  }

  HWY_INLINE Block terms_of(const Source& source, size_t block, hn::Vec<Floats> scale) const {
    Block terms = decode_block(decode, source.elements + (block * kBlockBytes));
    scale_block(terms, kMx ? scale_of(source, block) : scale);
    return terms;
  }

  static HWY_INLINE hn::Vec<Floats> fold(hn::Vec<Floats> a, hn::Vec<Floats> b) {
    if constexpr (kOp == XFER_SUM) return hn::Add(a, b);
    if constexpr (kAvoidsNegativeZero) return kOp == XFER_MAX ? hn::Max(a, b) : hn::Min(a, b);
    return kOp == XFER_MAX ? max_of_numbers(a, b) : min_of_numbers(a, b);
  }

  template <size_t... kIndex>
  HWY_INLINE void reduce_run(std::span<const Source> sources, size_t block, BlockWriter& output,
                             std::index_sequence<kIndex...> indices) const {
    const auto first_scale = scale_of(sources[0], block);
    std::array<Block, kRunBlocks> totals = {terms_of(sources[0], block + kIndex, first_scale)...};
    for (const Source& source : sources.subspan(1)) {
      const auto scale = scale_of(source, block);
      unrolled(
          [&](size_t i) XFER_STEP {
            const Block terms = terms_of(source, block + i, scale);
            for_each_pair([&](size_t j) XFER_STEP {
              totals[i][j] = {fold(totals[i][j].low, terms[j].low),
                              fold(totals[i][j].high, terms[j].high)};
            });
          },
          indices);
    }
    unrolled([&](size_t i) XFER_STEP { output.write(totals[i]); }, indices);
  }

  static constexpr bool kAverages = kOp == XFER_SUM;
  Decoder decode;
  float factor;  ///< An average's factor, or 1.
};

// The job is passed by value, so that the compiler knows that stores to the output do not alias it.
template <xfer_op kOp, bool kMx, class Decoder>
HWY_NOINLINE size_t reduce_tiles(const BlockJob job, Decoder decode) {
  const TileReader<kOp, kMx, Decoder> reader{decode, job.average.factor};
  BlockWriter output(job);
  size_t tile = job.first;
  for (; tile + kTileBlocks <= job.end && reader.is_ordinary(job.sources, tile, job.end);
       tile += kTileBlocks) {
    output.prefetch<kTileBlocks>(job.end - tile);
    for (size_t block = tile; block < tile + kTileBlocks; block += kRunBlocks) {
      reader.reduce_run(job.sources, block, output, std::make_index_sequence<kRunBlocks>());
    }
  }
  return tile;
}

template <bool kMx, class Decoder>
size_t reduce_with(const BlockJob& job, Decoder decode) {
  switch (job.reduction.op) {
    case XFER_MAX: return reduce_tiles<XFER_MAX, kMx>(job, decode);
    case XFER_MIN: return reduce_tiles<XFER_MIN, kMx>(job, decode);
    default: return reduce_tiles<XFER_SUM, kMx>(job, decode);
  }
}

template <bool kEnabled = !kIsFallback>
size_t reduce_ordinary(const BlockJob& job) {
  if constexpr (kEnabled) {
    const bool mx = job.reduction.input.scale == XFER_E8M0;
    switch (job.reduction.input.element) {
      case XFER_INT8: return reduce_with<false>(job, Int8());
      case XFER_INT4: return reduce_with<false>(job, Nibbles{Nibbles::kInt4});
      case XFER_E2M1: return reduce_with<true>(job, Nibbles{Nibbles::kE2m1});
      case XFER_HIF8:
#if HWY_TARGET == HWY_AVX3
        if (has_byte_permutes()) return reduce_with<false>(job, FiniteHif8ByTable());
#endif
        return reduce_with<false>(job, Hif8());
      case XFER_E4M3:
        return mx ? reduce_with<true>(job, FiniteE4m3()) : reduce_with<false>(job, FiniteE4m3());
      default: return mx ? reduce_with<true>(job, E5m2()) : reduce_with<false>(job, E5m2());
    }
  }
  return job.first;
}

}  // namespace
}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace xfer::impl {

bool has_shortcut(const Reduction& reduction) {
  const Encoding& input = reduction.input;
  if (!input.is_quantized() || input.is_nvfp4()) return false;
  return std::ranges::any_of(kNamedFormats, [&](const NamedFormat& named) {
    return input == Encoding{named.format.element, named.format.scale, named.format.group_size};
  });
}

TileKernel reduce_ordinary_for(Simd level) {
  if (level == Simd::kSse4 || level == Simd::kPortable) return nullptr;
  return XFER_PICK(TileKernel, level, reduce_ordinary<>);
}

}  // namespace xfer::impl
#endif
