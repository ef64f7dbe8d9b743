// The Hadamard rotation within groups. Compiled once for each instruction set.
//
// Forward it is H * D / n, and back D * H, where D flips fixed signs so that data of one sign does
// not become an outlier itself. Each element meets its partners in the same order on all targets.

#if defined(XFER_QUANT_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef XFER_QUANT_ROTATION_INL_H
#undef XFER_QUANT_ROTATION_INL_H
#else
#define XFER_QUANT_ROTATION_INL_H
#endif

#include "quant/codecs-inl.h"

#include <bit>

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {

inline constexpr size_t kVectorBytes = kLanes * sizeof(float);

/// Element i is -1 if bit i of the first 128 of pi's fraction is set, counting from the point.
inline constexpr std::array<float, kLargeGroup> kSigns = [] {
  constexpr std::array<uint64_t, 2> kPi = {0x243f6a8885a308d3, 0x13198a2e03707344};
  std::array<float, kLargeGroup> signs{};
  for (size_t i = 0; i < signs.size(); ++i)
    signs[i] = (kPi[i / 64] >> (63 - (i % 64)) & 1) != 0 ? -1 : 1;
  return signs;
}();

/// `value`, or the nearer limit if it lies beyond them and `origin` is finite.
HWY_INLINE hn::Vec<Floats> clipped(hn::Vec<Floats> value, hn::Vec<Floats> origin, float limit) {
  const auto bound = hn::Set(Floats(), limit);
  const auto is_finite =
      hn::Le(hn::Abs(origin), hn::Set(Floats(), std::numeric_limits<float>::max()));
  return hn::IfThenElse(hn::And(is_finite, hn::Gt(hn::Abs(value), bound)),
                        hn::CopySignToAbs(bound, value), value);
}

template <int kDistance = 1>
HWY_INLINE hn::Vec<Floats> transform_lanes(hn::Vec<Floats> value) {
  if constexpr (kDistance == kLanes) {
    return value;
  } else {
    const auto lane = hn::Iota(Ints(), 0);
    const auto distance = hn::Set(Ints(), kDistance);
    const auto partner =
        hn::TableLookupLanes(value, hn::IndicesFromVec(Floats(), hn::Xor(lane, distance)));
    const auto sign =
        hn::ShiftLeft<31 - std::countr_zero(unsigned{kDistance})>(hn::And(lane, distance));
    return transform_lanes<2 * kDistance>(
        hn::Add(partner, hn::Xor(value, hn::BitCast(Floats(), sign))));
  }
}

inline void transform_vectors(std::byte* values, size_t count, uint32_t group) {
  for (size_t distance = kVectorBytes; distance < group * sizeof(float); distance *= 2) {
    for (size_t at = 0; at < count * sizeof(float);
         at = (at + distance + kVectorBytes) & ~distance) {
      const auto a = load(Floats(), values + at);
      const auto b = load(Floats(), values + at + distance);
      store(hn::Add(a, b), values + at, false);
      store(hn::Sub(a, b), values + at + distance, false);
    }
  }
}

inline void rotate(std::byte* values, size_t count, uint32_t group) {
  const auto factor = hn::Set(Floats(), 1.0F / static_cast<float>(group));
  for (size_t i = 0; i < count; i += kLanes) {
    std::byte* const at = values + (i * sizeof(float));
    const auto signs = hn::LoadU(Floats(), &kSigns[i & (group - 1)]);
    store(transform_lanes(hn::Mul(load(Floats(), at), hn::Mul(signs, factor))), at, false);
  }
  transform_vectors(values, count, group);
}

inline void rotate_back(std::byte* values, size_t count, uint32_t group, float limit) {
  // With this headroom no sum on the way overflows.
  constexpr float kHeadroom = 2 * kLargeGroup;
  for (size_t at = 0; at < count * sizeof(float); at += kVectorBytes) {
    const auto small = hn::Mul(load(Floats(), values + at), hn::Set(Floats(), 1 / kHeadroom));
    store(transform_lanes(small), values + at, false);
  }
  transform_vectors(values, count, group);
  for (size_t i = 0; i < count; i += kLanes) {
    std::byte* const at = values + (i * sizeof(float));
    const auto small = load(Floats(), at);
    const auto factor =
        hn::Mul(hn::LoadU(Floats(), &kSigns[i & (group - 1)]), hn::Set(Floats(), kHeadroom));
    store(clipped(hn::Mul(small, factor), small, limit), at, false);
  }
}

}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
