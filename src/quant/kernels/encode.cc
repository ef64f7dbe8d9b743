// The encoder's kernels: scales and codes, and the arithmetic of error feedback.

#include "quant/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/kernels/encode.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cstring>

#include "quant/kernels/blocks-inl.h"
#include "quant/kernels/coders-inl.h"
#include "quant/kernels/nvfp4-inl.h"
#include "quant/kernels/rotation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {
namespace {

/// Scales are computed for this many groups at once, so that their long dependency chains overlap.
constexpr size_t kGroupsAtOnce = 16;

/// A value is encoded as min(|value| / divisor, top), with its sign.
struct Scaling {
  float divisor;
  float top;  ///< Negative for a group that is not finite, whose codes are 0.
};

/// Magnitudes as bits, which order like the magnitudes, with NaN highest.
using Magnitudes = std::array<int32_t, kGroupsAtOnce>;

/// Finds the largest magnitude in each of `count` groups, from group `first` on.
template <class Decoder, uint32_t kGroup>
HWY_INLINE void measure(const GroupJob& job, size_t first, size_t count, Magnitudes& magnitudes) {
  constexpr size_t kBytes = kGroup * Decoder::kBits / 8;
  // 16-bit floats are compared as they are, twice as many at a time.
  using Lanes = std::conditional_t<Decoder::kBits == 32, Ints, Shorts>;
  const auto mask = hn::Set(Lanes(), std::numeric_limits<hn::TFromD<Lanes>>::max());
  for (size_t i = 0; i < count; ++i) {
    const std::byte* const from = job.input + ((first + i) * kBytes);
    prefetch_ahead<kBytes, 8 * kPrefetchDistance>(from, (job.groups - first - i) * kBytes);
    auto largest = hn::Zero(Lanes());
#pragma GCC unroll 16
    for (size_t at = 0; at < kBytes; at += kVectorBytes)
      largest = hn::Max(largest, hn::And(load(Lanes(), from + at), mask));
    if constexpr (Decoder::kBits == 32) {
      magnitudes[i] = greatest_lane(largest);
    } else {
      const auto pairs = hn::BitCast(Ints(), largest);
      const int32_t half =
          greatest_lane(hn::Max(hn::And(pairs, integer(0xffff)), hn::ShiftRight<16>(pairs)));
      magnitudes[i] = std::is_same_v<Decoder, Bf16>
                          ? half << 16
                          : hn::GetLane(bits_in(widen_fp16(hn::Set(HalfWords(), half))));
    }
  }
}

/// Like measure(), for the input plus its residual, which it stores in `sums` as fp32.
template <class Decoder, uint32_t kGroup>
HWY_INLINE void add_and_measure(const GroupJob& job, size_t first, size_t count, std::byte* sums,
                                Magnitudes& magnitudes) {
  constexpr size_t kBytes = kGroup * Decoder::kBits / 8;
  constexpr size_t kFloatBytes = kGroup * sizeof(float);
  const auto factor = hn::Set(Floats(), job.factor);
  for (size_t i = 0; i < count; ++i, sums += kFloatBytes) {
    const std::byte* const input = job.input + ((first + i) * kBytes);
    const std::byte* const residual = job.residual + ((first + i) * kFloatBytes);
    prefetch_ahead<kBytes, 4 * kPrefetchDistance>(input, (job.groups - first - i) * kBytes);
    prefetch_ahead<kFloatBytes, 4 * kPrefetchDistance>(residual,
                                                       (job.groups - first - i) * kFloatBytes);
    const auto add_all = [&](auto clip) XFER_STEP {
      auto largest = hn::Zero(Ints());
      const auto add = [&](hn::Vec<Floats> value, size_t at) XFER_STEP {
        const auto sum =
            clip(hn::Add(value, hn::Mul(load(Floats(), residual + at), factor)), value);
        store(sum, sums + at, false);
        return magnitude_bits(sum);
      };
#pragma GCC unroll 2
      for (size_t at = 0; at < kFloatBytes; at += 2 * kVectorBytes) {
        const auto [low, high] = Decoder()(input + (at * Decoder::kBits / 32));
        largest = hn::Max(largest, hn::Max(add(low, at), add(high, at + kVectorBytes)));
      }
      return greatest_lane(largest);
    };
    magnitudes[i] = add_all([](auto sum, auto /*value*/) XFER_STEP { return sum; });
    if (HWY_UNLIKELY(magnitudes[i] > std::bit_cast<int32_t>(job.input_limit))) {
      magnitudes[i] = add_all([&](auto sum, auto origin)
                                  XFER_STEP { return clipped(sum, origin, job.input_limit); });
    }
  }
}

HWY_INLINE bool adds_residual(const GroupJob& job) {
  return job.residual != nullptr && !job.is_result;
}

template <class Decoder, uint32_t kGroup>
HWY_NOINLINE void first_pass(const GroupJob& given, size_t first, size_t count, std::byte* sums,
                             Magnitudes& magnitudes) {
  const GroupJob job = given;  // Stores to the output do not alias a copy.
  adds_residual(job) ? add_and_measure<Decoder, kGroup>(job, first, count, sums, magnitudes)
                     : measure<Decoder, kGroup>(job, first, count, magnitudes);
}

template <uint32_t kGroup>
auto first_pass_for(xfer_dtype type) {
  if (type == XFER_FP32) return first_pass<Fp32, kGroup>;
  return type == XFER_BF16 ? first_pass<Bf16, kGroup> : first_pass<Fp16, kGroup>;
}

/// Stores the scale of group `index`, and returns its value.
HWY_INLINE float choose_scale(const GroupJob& job, size_t index, int32_t largest, float target) {
  if (job.how.format.scale == XFER_E8M0) {
    const auto aim = std::bit_cast<int32_t>(target);
    const int32_t exponent = job.how.follows_ocp
                                 ? (largest >> kMantissa) - (aim >> kMantissa)
                                 : (largest - aim + (1 << kMantissa) - 1) >> kMantissa;
    const int32_t code = largest >= kInfinity ? 0xff : std::max(exponent + 127, 0);
    job.scales[index] = static_cast<std::byte>(code);
    return kE8m0[code];
  }
  float scale = std::max(std::bit_cast<float>(largest) / target, std::numeric_limits<float>::min());
  if (largest == 0) scale = 0;
  if (largest >= kInfinity) scale = std::numeric_limits<float>::quiet_NaN();
  std::memcpy(job.scales + (index * sizeof scale), &scale, sizeof scale);
  return scale;
}

template <class Coder>
HWY_INLINE Scaling scale_group(const GroupJob& job, size_t index, int32_t largest) {
  const float scale = choose_scale(job, index, largest, Coder::kLargest);
  if (HWY_LIKELY(largest != 0 && scale * Coder::kLargest <= job.limit))
    return {scale, Coder::kLargest};
  if (largest == 0) return {1, 0};
  if (largest >= kInfinity) return {1, -1};
  const bool is_free = job.may_overflow && std::bit_cast<float>(largest) > job.limit;
  return {scale, is_free ? Coder::kLargest : Coder::at_most(double{job.limit} / scale)};
}

/// base + weight * (exact - decoded), or 0 if that is not finite.
HWY_INLINE hn::Vec<Floats> plus_error(hn::Vec<Floats> base, hn::Vec<Floats> exact,
                                      hn::Vec<Floats> decoded, float weight) {
  const auto sum = hn::Add(base, hn::Mul(hn::Sub(exact, decoded), hn::Set(Floats(), weight)));
  return hn::IfThenElseZero(
      hn::Le(hn::Abs(sum), hn::Set(Floats(), std::numeric_limits<float>::max())), sum);
}

/// Encodes the group that begins at element `first`, whose `values` are of `type`.
template <class Coder, bool kStochastic>
HWY_INLINE void code_group(const GroupJob& job, size_t first, uint32_t group, Scaling scaling,
                           const std::byte* values, xfer_dtype type) {
  std::byte* to = job.elements + (first * Coder::kBits / 8);
  if (HWY_UNLIKELY(scaling.top < 0)) {
    std::memset(to, 0, group * Coder::kBits / 8);
    if (job.residual != nullptr)
      std::memset(job.residual + (first * sizeof(float)), 0, group * sizeof(float));
    return;
  }
  const auto divisor = hn::Set(Floats(), scaling.divisor);
  const auto top = hn::Set(Floats(), scaling.top);
  const auto random = [&](size_t i) XFER_STEP {
    return kStochastic ? random_bits(job.key, job.first + static_cast<uint32_t>(first + i))
                       : hn::Zero(Ints());
  };
  const auto code_pair = [&](Pair pair, size_t i) XFER_STEP {
    const Pair scaled{hn::Div(pair.low, divisor), hn::Div(pair.high, divisor)};
    const auto codes =
        Coder::template code<kStochastic>(scaled, top, {random(i), random(i + kLanes)});
    store_codes<Coder::kBits>(codes, to + (i * Coder::kBits / 8));
  };
  const auto floats_at = [&](size_t i) XFER_STEP { return Fp32()(values + (i * sizeof(float))); };
  if (type == XFER_FP32) {
#pragma GCC unroll 2
    for (size_t i = 0; i < group; i += kPairLanes) code_pair(floats_at(i), i);
  } else if (type == XFER_BF16) {
    for (size_t i = 0; i < group; i += kPairLanes)
      code_pair(Bf16()(values + (i * sizeof(uint16_t))), i);
  } else {
    for (size_t i = 0; i < group; i += kPairLanes)
      code_pair(Fp16()(values + (i * sizeof(uint16_t))), i);
  }
  // A loop of its own, because the processor cannot overlap longer chains of dependent operations.
  for (size_t i = 0; job.residual != nullptr && i < group; i += kPairLanes) {
    std::byte* const residual = job.residual + ((first + i) * sizeof(float));
    const Pair base =
        job.is_result ? Fp32()(residual) : Pair{hn::Zero(Floats()), hn::Zero(Floats())};
    const Pair exact = floats_at(i);
    const Pair codes = Coder::decoder()(to + (i * Coder::kBits / 8));
    store(plus_error(base.low, exact.low, hn::Mul(codes.low, divisor), job.weight), residual,
          false);
    store(plus_error(base.high, exact.high, hn::Mul(codes.high, divisor), job.weight),
          residual + kVectorBytes, false);
  }
}

/// Whether a group of integers has a scale that fits its largest value exactly, so that none needs
/// clipping, and that is too small for an error to overflow.
template <class Coder>
HWY_INLINE bool is_ordinary_integer_group(const GroupJob& job, Scaling scaling) {
  return std::is_same_v<Coder, IntegerCoder<Coder::kBits>> && job.how.format.scale == XFER_FP32 &&
         scaling.top == Coder::kLargest && job.weight >= 1 &&
         scaling.divisor * job.weight < 0x1p100F;
}

/// Does what code_group() does for such a group of an operand with a residual. It takes one loop,
/// since an integer needs no decoding.
template <size_t kBits>
HWY_INLINE void code_integers_with_residual(const GroupJob& job, size_t first, uint32_t group,
                                            Scaling scaling, const std::byte* values) {
  std::byte* const residual = job.residual + (first * sizeof(float));
  const auto divisor = hn::Set(Floats(), scaling.divisor);
  const auto magic = hn::Set(Floats(), kRoundingMagic);
  const auto round = [&](size_t at) XFER_STEP {
    const auto exact = load(Floats(), values + at);
    const auto biased = hn::Add(hn::Div(exact, divisor), magic);
    // Adding the negated code never gives -0, and a weight of 1 or more keeps it so.
    const auto error = hn::Add(exact, hn::Mul(hn::Sub(magic, biased), divisor));
    store(hn::Mul(error, hn::Set(Floats(), job.weight)), residual + at, false);
    return hn::Sub(bits_in(biased), bits_in(magic));
  };
#pragma GCC unroll 2
  for (size_t i = 0; i < group; i += kPairLanes) {
    const Integers low = round(i * sizeof(float));
    store_codes<kBits>(narrow(low, round((i + kLanes) * sizeof(float))),
                       job.elements + ((first + i) * kBits / 8));
  }
}

// The job is passed by value, so that the compiler knows that stores to the output do not alias it.
// If `kGroup` is 0, the group size comes from the job.
template <class Coder, bool kStochastic, uint32_t kGroup = 0>
HWY_NOINLINE void encode_groups(const GroupJob job) {
  const uint32_t group = kGroup != 0 ? kGroup : job.how.format.group;
  const auto measure_groups = group == kSmallGroup ? first_pass_for<kSmallGroup>(job.type)
                                                   : first_pass_for<kLargeGroup>(job.type);
  const xfer_dtype type = adds_residual(job) ? XFER_FP32 : job.type;
  const size_t group_bytes = bytes_of(type, group);
  const GroupJob shared = job;
  alignas(kCacheLine) std::array<std::byte, kGroupsAtOnce * kLargeGroup * sizeof(float)> sums;
  Magnitudes magnitudes;
  std::array<Scaling, kGroupsAtOnce> scalings;
  for (size_t first = 0; first < job.groups; first += kGroupsAtOnce) {
    const size_t count = std::min(kGroupsAtOnce, job.groups - first);
    measure_groups(shared, first, count, sums.data(), magnitudes);
    for (size_t i = 0; i < count; ++i)
      scalings[i] = scale_group<Coder>(job, first + i, magnitudes[i]);
    const std::byte* const values =
        adds_residual(job) ? sums.data() : job.input + (first * group_bytes);
    for (size_t i = 0; i < count; ++i) {
      const size_t start = (first + i) * group;
      if (!kStochastic && adds_residual(job) &&
          is_ordinary_integer_group<Coder>(job, scalings[i])) {
        code_integers_with_residual<Coder::kBits>(job, start, group, scalings[i],
                                                  values + (i * group_bytes));
      } else {
        code_group<Coder, kStochastic>(job, start, group, scalings[i], values + (i * group_bytes),
                                       type);
      }
    }
  }
}

template <class Coder>
void encode_with(const GroupJob& job) {
  if (job.how.is_stochastic) return encode_groups<Coder, true>(job);
  if constexpr (!kIsFallback) {
    if (job.how.format.group == kSmallGroup) return encode_groups<Coder, false, kSmallGroup>(job);
  }
  return encode_groups<Coder, false>(job);
}

void encode(const GroupJob& job) {
  switch (job.how.format.element) {
    case XFER_INT8: encode_with<IntegerCoder<8>>(job); break;
    case XFER_INT4: encode_with<IntegerCoder<4>>(job); break;
    case XFER_E2M1: encode_with<FloatCoder<2, 1, 6>>(job); break;
    case XFER_E4M3: encode_with<FloatCoder<4, 3, 448>>(job); break;
    case XFER_E5M2: encode_with<FloatCoder<5, 2, 57344>>(job); break;
    default: encode_with<Hif8Coder>(job); break;
  }
}

void divide(std::byte* values, float divisor, size_t count, float limit) {
  for (size_t at = 0; at < count * sizeof(float); at += kVectorBytes) {
    const auto value = load(Floats(), values + at);
    store(clipped(hn::Div(value, hn::Set(Floats(), divisor)), value, limit), values + at, false);
  }
}

void add(std::byte* values, const std::byte* residual, float factor, size_t count, float limit) {
  for (size_t at = 0; at < count * sizeof(float); at += kVectorBytes) {
    const auto value = load(Floats(), values + at);
    const auto lost = hn::Mul(load(Floats(), residual + at), hn::Set(Floats(), factor));
    store(clipped(hn::Add(value, lost), value, limit), values + at, false);
  }
}

void add_error(std::byte* residual, const std::byte* exact, const std::byte* decoded, size_t count,
               float weight) {
  for (size_t at = 0; at < count * sizeof(float); at += kVectorBytes) {
    store(plus_error(load(Floats(), residual + at), load(Floats(), exact + at),
                     load(Floats(), decoded + at), weight),
          residual + at, false);
  }
}

const CodecKernels* codec() {
  static constexpr CodecKernels kAll{encode,      measure_span, encode_span, rotate,
                                     rotate_back, divide,       add,         add_error};
  return &kAll;
}

}  // namespace
}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace xfer::impl {

const CodecKernels* codec_for(Simd level) {
  using Getter = const CodecKernels* (*)();
  return XFER_PICK(Getter, level, codec)();
}

}  // namespace xfer::impl
#endif
