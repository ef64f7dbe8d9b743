// From scaled fp32 values to the codes of the narrow types. Compiled once for each instruction set.
//
// A coder turns a Pair into 16-bit lanes, in narrow()'s order, with the codes in the low bits. It
// clips magnitudes to `top`, which its type can represent. Stochastic rounding takes 23 random
// bits.

#if defined(XFER_QUANT_CODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef XFER_QUANT_CODERS_INL_H
#undef XFER_QUANT_CODERS_INL_H
#else
#define XFER_QUANT_CODERS_INL_H
#endif

#include "quant/kernels/codecs-inl.h"

#include <bit>
#include <cmath>

HWY_BEFORE_NAMESPACE();
namespace xfer::impl::HWY_NAMESPACE {

using Integers = hn::Vec<Ints>;

inline constexpr int kMantissa = 23;
inline constexpr int32_t kInfinity = 0xff << kMantissa;

HWY_INLINE Integers integer(int32_t value) { return hn::Set(Ints(), value); }
HWY_INLINE Integers bits_in(hn::Vec<Floats> value) { return hn::BitCast(Ints(), value); }
HWY_INLINE hn::Vec<Shorts> shorts(int16_t value) { return hn::Set(Shorts(), value); }

HWY_INLINE Integers magnitude_bits(hn::Vec<Floats> value) {
  return hn::And(bits_in(value), integer(INT32_MAX));
}

HWY_INLINE int32_t greatest_lane(Integers values) {
  return hn::GetLane(hn::MaxOfLanes(Ints(), values));
}

struct Randoms {
  Integers low, high;
};

/// 23 random bits for each element from `index` on, from two keyed rounds of multiply and
/// xor-shift.
HWY_INLINE Integers random_bits(uint64_t key, uint32_t index) {
  auto word = hn::Add(lane_indices(), bits(index + static_cast<uint32_t>(key)));
  word = hn::Mul(hn::Xor(word, hn::ShiftRight<16>(word)), bits(0x7feb352d));
  word = hn::Xor(word, bits(static_cast<uint32_t>(key >> 32)));
  word = hn::Mul(hn::Xor(word, hn::ShiftRight<15>(word)), bits(0x846ca68b));
  return hn::BitCast(Ints(),
                     hn::ShiftRight<32 - kMantissa>(hn::Xor(word, hn::ShiftRight<16>(word))));
}

/// Takes the codes in narrow()'s order.
template <size_t kBits>
HWY_INLINE void store_codes(hn::Vec<Shorts> codes, std::byte* to) {
  if constexpr (kBits == 8) {
    // Narrowing first leaves one permutation across blocks, which is slow.
    alignas(16) static constexpr ByteTable kLowBytes = {0, 2, 4, 6, 8, 10, 12, 14,
                                                        0, 2, 4, 6, 8, 10, 12, 14};
    auto quads =
        hn::BitCast(Ints(), hn::TableLookupBytes(hn::BitCast(Bytes(), codes),
                                                 hn::LoadDup128(Bytes(), kLowBytes.data())));
    if constexpr (kLanes > 4) {
      static constexpr auto kOrder = kLanes == 8
                                         ? std::array<int32_t, 16>{0, 4, 1, 5}
                                         : std::array<int32_t, 16>{0, 4, 8, 12, 1, 5, 9, 13};
      quads = hn::TableLookupLanes(quads, hn::SetTableIndices(Ints(), kOrder.data()));
    }
    const hn::Half<Bytes> d;
    hn::StoreU(hn::LowerHalf(d, hn::BitCast(Bytes(), quads)), d, reinterpret_cast<uint8_t*>(to));
  } else {
    const hn::Rebind<uint8_t, Bits> d;
    const auto pairs = hn::And(hn::BitCast(Bits(), in_order(codes)), bits(0x000f000f));
    hn::StoreU(hn::TruncateTo(d, hn::Or(pairs, hn::ShiftRight<12>(pairs))), d,
               reinterpret_cast<uint8_t*>(to));
  }
}

/// Narrows with saturation. The lanes come in whichever order is cheapest.
HWY_INLINE hn::Vec<Shorts> narrow(Integers low, Integers high) {
  return hn::ReorderDemote2To(Shorts(), low, high);
}

/// -1 where the sign bit is set, and otherwise 0.
HWY_INLINE hn::Vec<Shorts> signs_of(Pair values) {
  return hn::ShiftRight<15>(narrow(bits_in(values.low), bits_in(values.high)));
}

HWY_INLINE Pair magnitudes_of(Pair values, hn::Vec<Floats> top) {
  return {hn::Min(hn::Abs(values.low), top), hn::Min(hn::Abs(values.high), top)};
}

/// Divides `magnitude` by a power of two and rounds to an integer. `unit` is that power's exponent
/// field.
template <bool kStochastic>
HWY_INLINE Integers count_units(hn::Vec<Floats> magnitude, Integers unit, Integers random) {
  if constexpr (kStochastic) {
    const auto factor = hn::BitCast(
        Floats(), hn::Sub(bits((254U + kMantissa) << kMantissa), hn::BitCast(Bits(), unit)));
    return hn::ShiftRight<kMantissa>(
        hn::Add(hn::ConvertTo(Ints(), hn::Mul(magnitude, factor)), random));
  } else {
    // One ulp of this number equals the unit, so the addition does the rounding.
    const auto magic = hn::Add(unit, integer(kMantissa << kMantissa));
    return hn::Sub(bits_in(hn::Add(magnitude, hn::BitCast(Floats(), magic))), magic);
  }
}

/// The largest value with `mantissa_bits` mantissa bits that is not above `bound`.
inline float truncated(double bound, int mantissa_bits) {
  const int exponent = std::ilogb(bound) - mantissa_bits;
  return static_cast<float>(std::ldexp(std::floor(std::ldexp(bound, -exponent)), exponent));
}

/// One ulp of this number is 1, so adding it rounds to an integer.
inline constexpr float kRoundingMagic = 0x1.8p23F;

template <size_t kWidth>
struct IntegerCoder {
  static constexpr size_t kBits = kWidth;
  static constexpr float kLargest = (1 << (kWidth - 1)) - 1;

  static float at_most(double bound) { return static_cast<float>(std::floor(bound)); }
  static auto decoder() {
    if constexpr (kWidth == 8) {
      return Int8();
    } else {
      return Nibbles{Nibbles::kInt4};
    }
  }

  template <bool kStochastic>
  static HWY_INLINE hn::Vec<Shorts> code(Pair values, hn::Vec<Floats> top, Randoms random) {
    if constexpr (kStochastic) {
      const auto [low, high] = magnitudes_of(values, top);
      const auto one = integer(127 << kMantissa);
      const auto units = narrow(count_units<true>(low, one, random.low),
                                count_units<true>(high, one, random.high));
      const auto negative = signs_of(values);
      return hn::Sub(hn::Xor(units, negative), negative);
    } else {
      const auto magic = hn::Set(Floats(), kRoundingMagic);
      const auto round = [&](hn::Vec<Floats> value) HWY_ATTR {
        return hn::Sub(bits_in(hn::Add(value, magic)), bits_in(magic));
      };
      const auto most = narrow(round(top), round(top));
      return hn::Max(hn::Min(narrow(round(values.low), round(values.high)), most), hn::Neg(most));
    }
  }
};

template <int kExponentBits, int kMantissaBits, int kLargestValue>
struct FloatCoder {
  static constexpr size_t kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr float kLargest = kLargestValue;

  static float at_most(double bound) { return truncated(bound, kMantissaBits); }
  static auto decoder() {
    if constexpr (kExponentBits == 2) {
      return Nibbles{Nibbles::kE2m1};
    } else {
      return std::conditional_t<kExponentBits == 4, E4m3, E5m2>();
    }
  }

  template <bool kStochastic>
  static HWY_INLINE hn::Vec<Shorts> code(Pair values, hn::Vec<Floats> top, Randoms random) {
    constexpr int32_t kLowest = 129 - (1 << (kExponentBits - 1));
    const auto round = [&](hn::Vec<Floats> magnitude, Integers own_random) HWY_ATTR {
      const auto binade = hn::Max(hn::And(bits_in(magnitude), integer(0xff << kMantissa)),
                                  integer(kLowest << kMantissa));
      const auto unit = hn::Sub(binade, integer(kMantissaBits << kMantissa));
      // The units include the leading one, and carry into the exponent if rounding doubled them.
      return hn::Add(hn::ShiftRight<kMantissa - kMantissaBits>(binade),
                     count_units<kStochastic>(magnitude, unit, own_random));
    };
    const auto [low, high] = magnitudes_of(values, top);
    const auto code = hn::Sub(narrow(round(low, random.low), round(high, random.high)),
                              shorts(kLowest << kMantissaBits));
    // The code is sign-extended, as integer codes are.
    return hn::Or(code, hn::And(signs_of(values), shorts(-(1 << (kBits - 1)))));
  }
};

/// The hif8 coder. Groups are scaled to 15, the largest value with three mantissa bits. It works on
/// the upper halves of the floats, which suffice for rounding with ties away from zero.
struct Hif8Coder {
  static constexpr size_t kBits = 8;
  static constexpr float kLargest = 15;
  static constexpr int16_t kSmallest = 105 << 7;

  // Indexed by zone(): half an ulp, and two constants that give the code of a magnitude under 1/2.
  alignas(16) static constexpr ByteTable kHalf = {8, 16, 32, 32, 64, 64};
  alignas(16) static constexpr ByteTable kBase = {0x20, 0x40, 0x60, 0x60, 23, 23};
  alignas(16) static constexpr ByteTable kEighthsPlusOne = {9, 5, 3, 3, 0, 0};

  static float at_most(double bound) { return truncated(bound, 3); }
  static Hif8 decoder() { return {}; }

  /// A quarter of a negative exponent's magnitude, as an index.
  static HWY_INLINE hn::Vec<Words> zone(hn::Vec<Shorts> halves) {
    const auto depth = hn::SaturatedSub(word((128 << 7) - 1), hn::BitCast(Words(), halves));
    return hn::Or(hn::ShiftRight<9>(depth), word(0x8000));
  }
  static HWY_INLINE hn::Vec<Shorts> by_zone(const ByteTable& table, hn::Vec<Words> index) {
    return hn::BitCast(Shorts(), look_up(table, index));
  }

  static HWY_INLINE hn::Vec<Shorts> upper_halves(Integers low, Integers high) {
    return narrow(hn::ShiftRight<16>(low), hn::ShiftRight<16>(high));
  }

  static HWY_INLINE hn::Vec<Shorts> round_to_nearest(Pair magnitudes) {
    const auto exact = upper_halves(bits_in(magnitudes.low), bits_in(magnitudes.high));
    const auto raised = hn::Max(exact, shorts(kSmallest));
    const auto half = by_zone(kHalf, zone(raised));
    const auto rounded = hn::And(hn::Add(raised, half), hn::Neg(hn::Add(half, half)));
    return hn::IfThenZeroElse(hn::Lt(exact, shorts(kSmallest - (1 << 7))), rounded);
  }

  static HWY_INLINE Integers round_at_random(hn::Vec<Floats> magnitude, Integers random) {
    const auto value = bits_in(magnitude);
    const auto below = [&](float limit) HWY_ATTR {
      return hn::Lt(value, integer(std::bit_cast<int32_t>(limit)));
    };
    auto dropped = integer((1 << 20) - 1);
    dropped = hn::Or(dropped, hn::IfThenElseZero(below(0x1p-3F), integer(1 << 20)));
    dropped = hn::Or(dropped, hn::IfThenElseZero(below(0x1p-7F), integer(1 << 21)));
    dropped = hn::Or(dropped, hn::IfThenElseZero(below(0x1p-15F), integer(1 << 22)));
    const auto smallest = integer(kSmallest << 16);
    const auto one_or_none =
        count_units<true>(hn::Min(magnitude, hn::BitCast(Floats(), smallest)), smallest, random);
    return hn::IfThenElse(below(0x1p-22F), hn::And(hn::Neg(one_or_none), smallest),
                          hn::AndNot(dropped, hn::Add(value, hn::And(random, dropped))));
  }

  template <bool kStochastic>
  static HWY_INLINE hn::Vec<Shorts> code(Pair values, hn::Vec<Floats> top, Randoms random) {
    const Pair magnitudes = magnitudes_of(values, top);
    const auto rounded = kStochastic ? upper_halves(round_at_random(magnitudes.low, random.low),
                                                    round_at_random(magnitudes.high, random.high))
                                     : round_to_nearest(magnitudes);
    // Eight times the exponent, or its magnitude, plus three bits of mantissa.
    const auto up = hn::Sub(hn::ShiftRight<4>(rounded), shorts(127 * 8));
    const auto down = hn::Xor(hn::Sub(shorts(7), up), shorts(7));
    const auto index = zone(rounded);
    const auto eighths = hn::Sub(hn::Mul(down, by_zone(kEighthsPlusOne, index)), down);
    const auto small = hn::Add(by_zone(kBase, index), hn::ShiftRight<3>(eighths));
    // The exponents -1, 0, 1, 2 and 3 start at the codes 0x18, 0x08, 0x10, 0x20 and 0x28.
    const auto offset = hn::Add(hn::And(hn::ShiftRight<15>(up), shorts(0x18)),
                                hn::IfThenElseZero(hn::Gt(up, shorts(15)), shorts(8)));
    const auto code =
        hn::IfThenElse(hn::Lt(up, shorts(-8)), small, hn::Add(hn::Add(up, shorts(8)), offset));
    // There is no -0: that code is the NaN.
    return hn::IfThenZeroElse(hn::Eq(rounded, shorts(0)),
                              hn::Or(code, hn::And(signs_of(values), shorts(-0x80))));
  }
};

}  // namespace xfer::impl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
