// The NVFP4 encoder, for one span of fp32 values. Compiled once for each instruction set.

#if defined(XFER_QUANT_NVFP4_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef XFER_QUANT_NVFP4_INL_H
#undef XFER_QUANT_NVFP4_INL_H
#else
#define XFER_QUANT_NVFP4_INL_H
#endif

#include "quant/kernels/blocks-inl.h"
#include "quant/kernels/coders-inl.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "quant/limits.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {

using E2m1Coder = FloatCoder<2, 1, 6>;
using E4m3Coder = FloatCoder<4, 3, 448>;

inline constexpr size_t kSpanGroups = kTensorSpan / kNvfp4Group;
using SpanFloats = std::array<float, kSpanGroups>;

/// Gives each of `kGroups` groups an equal run of lanes, whose maximum is the group's. This takes a
/// third of the instructions that finding the greatest lane of each group would.
template <size_t kGroups>
HWY_INLINE Integers fold_magnitudes(const std::byte* values) {
  if constexpr (kGroups == 1) {
    auto largest = magnitude_bits(load(Floats(), values));
#pragma GCC unroll 4
    for (size_t i = kLanes; i < kNvfp4Group; i += kLanes)
      largest = hn::Max(largest, magnitude_bits(load(Floats(), values + (i * sizeof(float)))));
    return largest;
  } else {
    constexpr size_t kHalf = kGroups / 2;
    const auto low = fold_magnitudes<kHalf>(values);
    const auto high = fold_magnitudes<kHalf>(values + (kHalf * kNvfp4Group * sizeof(float)));
    return hn::Max(hn::ConcatEven(Ints(), high, low), hn::ConcatOdd(Ints(), high, low));
  }
}

inline float measure_span(const std::byte* values, SpanMaxima& maxima) {
  auto largest = hn::Zero(Ints());
  for (size_t group = 0; group < kSpanGroups; group += kLanes) {
    const auto each = fold_magnitudes<kLanes>(values + (group * kNvfp4Group * sizeof(float)));
    hn::StoreU(each, Ints(), &maxima[group]);
    largest = hn::Max(largest, hn::IfThenElseZero(hn::Lt(each, integer(kInfinity)), each));
  }
  return std::bit_cast<float>(greatest_lane(largest));
}

/// Stores the groups' scales, and returns their products with the tensor scale, or 1 for a scale of
/// 0. A scale is rounded up for stochastic rounding, which clipping would bias. The groups that are
/// not finite are left to the caller.
template <bool kStochastic>
HWY_INLINE SpanFloats choose_group_scales(const SpanJob& job) {
  const auto tensor_scale = hn::Set(Floats(), job.tensor_scale);
  const auto wanted = [&](size_t group) XFER_STEP {
    const auto largest = hn::LoadU(Ints(), &(*job.maxima)[group]);
    const auto quotient =
        hn::Div(hn::Div(hn::BitCast(Floats(), largest), hn::Set(Floats(), E2m1Coder::kLargest)),
                tensor_scale);
    const auto is_usual =
        hn::And(hn::Gt(largest, hn::Zero(Ints())), hn::Lt(largest, integer(kInfinity)));
    return hn::IfThenElseZero(hn::RebindMask(Floats(), is_usual),
                              hn::Max(quotient, hn::Set(Floats(), kE4m3[1])));
  };
  const auto divisor_for = [&](hn::Vec<Floats> scale) XFER_STEP {
    return hn::IfThenElse(hn::Eq(scale, hn::Zero(Floats())), hn::Set(Floats(), 1),
                          hn::Mul(scale, tensor_scale));
  };
  const auto upward = integer((1 << kMantissa) - 1);
  SpanFloats divisors;
  for (size_t group = 0; group < kSpanGroups; group += kPairLanes) {
    std::byte* const to = job.groups.scales + group;
    store_codes<8>(
        E4m3Coder::code<kStochastic>({wanted(group), wanted(group + kLanes)},
                                     hn::Set(Floats(), E4m3Coder::kLargest), {upward, upward}),
        to);
    const Pair scales = E4m3()(to);
    hn::StoreU(divisor_for(scales.low), Floats(), &divisors[group]);
    hn::StoreU(divisor_for(scales.high), Floats(), &divisors[group + kLanes]);
  }
  return divisors;
}

/// The largest code of each group that does not decode past the limit.
inline SpanFloats choose_tops(const SpanJob& span, const SpanFloats& divisors) {
  const GroupJob& job = span.groups;
  SpanFloats tops;
  tops.fill(E2m1Coder::kLargest);
  if (span.tensor_scale * E4m3Coder::kLargest * E2m1Coder::kLargest <= job.limit) return tops;
  for (size_t group = 0; group < kSpanGroups; ++group) {
    const float limit = group < job.groups ? limit_of(XFER_FP32) : job.limit;
    const bool is_free = job.may_overflow && std::bit_cast<float>((*span.maxima)[group]) > limit;
    if (!is_free && divisors[group] * E2m1Coder::kLargest > limit)
      tops[group] = E2m1Coder::at_most(double{limit} / divisors[group]);
  }
  return tops;
}

template <bool kStochastic>
HWY_NOINLINE void encode_span_rounded(const SpanJob& given) {
  const GroupJob job = given.groups;  // Stores to the output do not alias a copy.
  const SpanMaxima& maxima = *given.maxima;
  const SpanFloats divisors = choose_group_scales<kStochastic>(given);
  const SpanFloats tops = choose_tops(given, divisors);

  const auto scaled = [&](size_t i) XFER_STEP {
    const auto value = hn::Div(load(Floats(), job.input + (i * sizeof(float))),
                               hn::Set(Floats(), divisors[i / kNvfp4Group]));
    return hn::CopySignToAbs(hn::Min(hn::Abs(value), hn::Set(Floats(), tops[i / kNvfp4Group])),
                             value);
  };
  const auto random = [&](size_t i) XFER_STEP {
    return kStochastic ? random_bits(job.key, job.first + static_cast<uint32_t>(i))
                       : hn::Zero(Ints());
  };
#pragma GCC unroll 2
  for (size_t i = 0; i < kTensorSpan; i += kPairLanes) {
    store_codes<4>(E2m1Coder::code<kStochastic>({scaled(i), scaled(i + kLanes)},
                                                hn::Set(Floats(), E2m1Coder::kLargest),
                                                {random(i), random(i + kLanes)}),
                   job.elements + (i / 2));
  }

  auto largest = hn::Zero(Ints());
  for (size_t group = 0; group < kSpanGroups; group += kLanes)
    largest = hn::Max(largest, hn::LoadU(Ints(), &maxima[group]));
  if (HWY_LIKELY(hn::AllTrue(Ints(), hn::Lt(largest, integer(kInfinity))))) return;
  for (size_t group = 0; group < kSpanGroups; ++group) {
    if (maxima[group] < kInfinity) continue;
    job.scales[group] = std::byte{0x7f};
    std::memset(job.elements + (group * kNvfp4Group / 2), 0, kNvfp4Group / 2);
  }
}

inline void encode_span(const SpanJob& job) {
  job.groups.how.is_stochastic ? encode_span_rounded<true>(job) : encode_span_rounded<false>(job);
}

}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
