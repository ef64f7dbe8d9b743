// The Hadamard rotation within groups. Compiled once for each instruction set.
//
// The forward rotation is H * D / n and the inverse is D * H. D flips a fixed set of signs, so that
// data of one sign does not itself become an outlier. The butterfly stages run in the same order on
// all targets.

#if defined(XFER_QUANT_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef XFER_QUANT_ROTATION_INL_H
#undef XFER_QUANT_ROTATION_INL_H
#else
#define XFER_QUANT_ROTATION_INL_H
#endif

#include "quant/kernels/blocks-inl.h"

#include <bit>

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {

inline constexpr size_t kVectorBytes = kLanes * sizeof(float);

/// Element i is -1 if bit i of pi's fraction, counted from the binary point, is set.
inline constexpr std::array<float, kLargeGroup> kSigns = [] {
  constexpr std::array<uint64_t, 2> kPi = {0x243f6a8885a308d3, 0x13198a2e03707344};
  std::array<float, kLargeGroup> signs{};
  for (size_t i = 0; i < signs.size(); ++i)
    signs[i] = (kPi[i / 64] >> (63 - (i % 64)) & 1) != 0 ? -1 : 1;
  return signs;
}();

/// Clamps `value` to [-limit, limit] if `origin` is finite.
HWY_INLINE hn::Vec<Floats> clipped(hn::Vec<Floats> value, hn::Vec<Floats> origin, float limit) {
  const auto bound = hn::Set(Floats(), limit);
  const auto is_finite =
      hn::Le(hn::Abs(origin), hn::Set(Floats(), std::numeric_limits<float>::max()));
  return hn::IfThenElse(hn::And(is_finite, hn::Gt(hn::Abs(value), bound)),
                        hn::CopySignToAbs(bound, value), value);
}

/// Exchanges the lanes that are `kDistance` apart.
template <size_t kDistance>
HWY_INLINE hn::Vec<Floats> partners_of(hn::Vec<Floats> value) {
  if constexpr (kDistance == 1) {
    return hn::Shuffle2301(value);
  } else if constexpr (kDistance == 2) {
    return hn::Shuffle1032(value);
  } else if constexpr (kDistance == 4) {
    return hn::SwapAdjacentBlocks(value);
  } else {
    return hn::ConcatLowerUpper(Floats(), value, value);
  }
}

/// The stages within one vector.
template <size_t kDistance = 1>
HWY_INLINE hn::Vec<Floats> transform_lanes(hn::Vec<Floats> value) {
  if constexpr (kDistance == kLanes) {
    return value;
  } else {
    alignas(64) static constexpr std::array<float, 16> kSign = [] {
      std::array<float, 16> signs{};
      for (size_t i = 0; i < signs.size(); ++i) signs[i] = (i & kDistance) != 0 ? -1 : 1;
      return signs;
    }();
    // The product is exact, so it does not matter whether the addition is fused.
    return transform_lanes<2 * kDistance>(
        hn::MulAdd(value, hn::Load(Floats(), kSign.data()), partners_of<kDistance>(value)));
  }
}

/// Multiplies `kCount` elements by H. `get` returns the vector at an index, and `put` takes each
/// vector of the result with its index. Once inlined, all the vectors stay in registers.
template <size_t kCount, class Get, class Put>
HWY_INLINE void transform(Get get, Put put) {
  constexpr size_t kVectors = kCount / kLanes;
  // NOLINTNEXTLINE(*-avoid-c-arrays): GCC compiles std::array's constructor for the wrong target.
  hn::Vec<Floats> vectors[kVectors];
#pragma GCC unroll 16
  for (size_t i = 0; i < kVectors; ++i) vectors[i] = transform_lanes(get(i * kLanes));
  constexpr size_t kStages = std::countr_zero(kVectors);
#pragma GCC unroll 8
  for (size_t stage = 0; stage < kStages; ++stage) {
    const size_t distance = size_t{1} << stage;
#pragma GCC unroll 16
    for (size_t pair = 0; pair < kVectors / 2; ++pair) {
      const size_t i = pair + (pair & ~(distance - 1));
      const auto sum = hn::Add(vectors[i], vectors[i + distance]);
      vectors[i + distance] = hn::Sub(vectors[i], vectors[i + distance]);
      vectors[i] = sum;
    }
  }
#pragma GCC unroll 16
  for (size_t i = 0; i < kVectors; ++i) put(vectors[i], i * kLanes);
}

/// kSigns, multiplied by 2^`kExponent`.
template <int kExponent>
HWY_INLINE hn::Vec<Floats> signs_at(size_t index) {
  alignas(64) static constexpr std::array<float, kLargeGroup> kScaled = [] {
    std::array<float, kLargeGroup> signs = kSigns;
    for (float& sign : signs) sign *= std::bit_cast<float>((127 + kExponent) << 23);
    return signs;
  }();
  return hn::Load(Floats(), &kScaled[index]);
}

template <size_t kGroup>
void rotate_groups(std::byte* to, const std::byte* from, size_t count) {
  for (size_t group = 0; group < count; group += kGroup) {
    transform<kGroup>(
        [&](size_t i) XFER_STEP {
          return hn::Mul(load(Floats(), from + ((group + i) * sizeof(float))),
                         signs_at<-std::countr_zero(kGroup)>(i));
        },
        [&](hn::Vec<Floats> value, size_t i)
            XFER_STEP { store(value, to + ((group + i) * sizeof(float)), false); });
  }
}

template <size_t kGroup>
void rotate_groups_back(std::byte* values, size_t count, float limit) {
  // With this many bits of headroom, no intermediate sum overflows.
  constexpr int kHeadroom = 8;
  for (size_t group = 0; group < count; group += kGroup) {
    transform<kGroup>(
        [&](size_t i) XFER_STEP {
          return hn::Mul(load(Floats(), values + ((group + i) * sizeof(float))),
                         hn::Set(Floats(), 1.0F / (1 << kHeadroom)));
        },
        [&](hn::Vec<Floats> small, size_t i) XFER_STEP {
          store(clipped(hn::Mul(small, signs_at<kHeadroom>(i)), small, limit),
                values + ((group + i) * sizeof(float)), false);
        });
  }
}

inline void rotate(std::byte* to, const std::byte* from, size_t count, uint32_t group) {
  switch (group) {
    case kNvfp4Group: rotate_groups<kNvfp4Group>(to, from, count); break;
    case kSmallGroup: rotate_groups<kSmallGroup>(to, from, count); break;
    default: rotate_groups<kLargeGroup>(to, from, count);
  }
}

inline void rotate_back(std::byte* values, size_t count, uint32_t group, float limit) {
  switch (group) {
    case kNvfp4Group: rotate_groups_back<kNvfp4Group>(values, count, limit); break;
    case kSmallGroup: rotate_groups_back<kSmallGroup>(values, count, limit); break;
    default: rotate_groups_back<kLargeGroup>(values, count, limit);
  }
}

}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
