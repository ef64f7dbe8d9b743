// Loads, stores and ops that all kernels use. Compiled once for each instruction set.

#if defined(XFER_QUANT_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef XFER_QUANT_VECTORS_INL_H
#undef XFER_QUANT_VECTORS_INL_H
#else
#define XFER_QUANT_VECTORS_INL_H
#endif

#include "quant/kernels/targets.h"

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <limits>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// How far ahead of their reads the kernels prefetch, in bytes. Sources are often in another core's
/// cache, and the hardware prefetcher restarts on each page.
inline constexpr size_t kPrefetchDistance = 1024;

template <size_t kBytes>
HWY_INLINE void prefetch_lines(const std::byte* from) {
  hwy::Prefetch(from);
  if constexpr (kBytes > kCacheLine) prefetch_lines<kBytes - kCacheLine>(from + kCacheLine);
}

/// Prefetches only within the `left` bytes at `from`. The addresses after a buffer often have no
/// page, and each prefetch there walks the page tables, which takes over 100 ns in a virtual
/// machine.
template <size_t kBytes, size_t kDistance = kPrefetchDistance>
HWY_INLINE void prefetch_ahead(const std::byte* from, size_t left) {
  if (HWY_LIKELY(left >= kDistance + kBytes)) prefetch_lines<kBytes>(from + kDistance);
}

// Memory is accessed as bytes, which have no alignment and may alias anything.

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
  return hn::BitCast(
      d, hn::LoadU(hn::Repartition<uint8_t, D>(), reinterpret_cast<const uint8_t*>(from)));
}

template <class D>
HWY_INLINE void stream_bytes(D d, hn::Vec<D> bytes, uint8_t* to) {
  // Stores 16 bytes at a time, which is all that malloc aligns to. The CPU combines them into
  // lines.
  if constexpr (hn::MaxLanes(D()) == 16) {
    hn::Stream(bytes, d, to);
  } else {
    const hn::Half<D> half;
    stream_bytes(half, hn::LowerHalf(half, bytes), to);
    stream_bytes(half, hn::UpperHalf(half, bytes), to + hn::MaxLanes(half));
  }
}

template <class V>
HWY_INLINE void store(V value, std::byte* to, bool stream) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> d;
  if (stream) {
    stream_bytes(d, hn::BitCast(d, value), reinterpret_cast<uint8_t*>(to));
  } else {
    hn::StoreU(hn::BitCast(d, value), d, reinterpret_cast<uint8_t*>(to));
  }
}

/// The floating-point minimum that propagates NaN and has -0 < +0.
template <class V>
HWY_INLINE V exact_min(V a, V b) {
  // Each selection returns its second operand if the two are equal or unordered. So the or of both
  // has the sign bit of either zero, and a NaN's full exponent and nonzero mantissa.
#if HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128
  return hn::Or(hn::Min(a, b), hn::Min(b, a));
#else
  return hn::Or(hn::IfThenElse(hn::Lt(a, b), a, b), hn::IfThenElse(hn::Lt(b, a), b, a));
#endif
}

// The minimum and the maximum of floats that are not NaN, with -0 < +0.

template <class V>
HWY_INLINE V min_of_numbers(V a, V b) {
#if HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128
  return hn::Min(a, b);
#else
  return exact_min(a, b);
#endif
}

template <class V>
HWY_INLINE V max_of_numbers(V a, V b) {
#if HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128
  return hn::Max(a, b);
#else
  return hn::And(hn::Max(a, b), hn::Max(b, a));
#endif
}

template <class V>
HWY_INLINE V multiply(V a, V b) {
  const hn::DFromV<V> d;
  if constexpr (sizeof(hn::TFromV<V>) == 1) {
    // No instruction set multiplies bytes: take the even ones, then the odd ones, as words.
    const hn::Repartition<uint16_t, decltype(d)> words;
    const auto x = hn::BitCast(words, a);
    const auto y = hn::BitCast(words, b);
    const auto low = hn::Set(words, 0x00ff);
    return hn::BitCast(
        d, hn::Or(hn::And(hn::Mul(x, y), low), hn::Mul(hn::ShiftRight<8>(x), hn::AndNot(low, y))));
  } else {
    return hn::Mul(a, b);
  }
}

template <xfer_op kOp, class V>
HWY_INLINE V combine(V a, V b) {
  constexpr bool kFloat = std::is_floating_point_v<hn::TFromV<V>>;
  if constexpr (kOp == XFER_SUM) return hn::Add(a, b);
  if constexpr (kOp == XFER_PROD) return multiply(a, b);
  if constexpr (kOp == XFER_MIN && kFloat) return exact_min(a, b);
  if constexpr (kOp == XFER_MAX && kFloat) return hn::Neg(exact_min(hn::Neg(a), hn::Neg(b)));
  if constexpr (kOp == XFER_MIN && !kFloat) return hn::Min(a, b);
  if constexpr (kOp == XFER_MAX && !kFloat) return hn::Max(a, b);
  if constexpr (kOp == XFER_BAND) return hn::And(a, b);
  if constexpr (kOp == XFER_BOR) return hn::Or(a, b);
  if constexpr (kOp == XFER_BXOR) return hn::Xor(a, b);
}

/// Replaces every NaN with the positive quiet NaN, because CPUs differ in which NaN they produce.
template <class V>
HWY_INLINE V canonical_nan(V value) {
  using Float = hn::TFromV<V>;
  const auto nan = hn::Set(hn::DFromV<V>(), std::numeric_limits<Float>::quiet_NaN());
  return hn::IfThenElse(hn::Eq(value, value), value, nan);
}

}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
