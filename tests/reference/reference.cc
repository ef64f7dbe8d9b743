#include "reference/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace xfer::reference {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A sign bit, an exponent and a mantissa, with IEEE's bias and subnormals.
struct Layout {
  int exponent_bits;
  int mantissa_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t top_exponent() const { return (uint64_t{1} << exponent_bits) - 1; }
  uint64_t one() const { return uint64_t{1} << mantissa_bits; }
  uint64_t sign() const { return one() << exponent_bits; }
};

constexpr Layout kFp16{5, 10};
constexpr Layout kBf16{8, 7};

double decode_finite(Layout layout, uint64_t code) {
  const uint64_t mantissa = code % layout.one();
  const auto exponent = static_cast<int>(code / layout.one() & layout.top_exponent());
  const double magnitude =
      std::ldexp(static_cast<double>(exponent == 0 ? mantissa : layout.one() + mantissa),
                 std::max(exponent, 1) - layout.bias() - layout.mantissa_bits);
  return (code & layout.sign()) != 0 ? -magnitude : magnitude;
}

double decode_ieee(Layout layout, uint64_t code) {
  const double value = decode_finite(layout, code);
  if ((code / layout.one() & layout.top_exponent()) != layout.top_exponent()) return value;
  return code % layout.one() == 0 ? std::copysign(kInfinity, value) : kNan;
}

uint64_t encode_ieee(Layout layout, double value) {
  const uint64_t infinity = layout.top_exponent() * layout.one();
  if (std::isnan(value)) return infinity + (layout.one() / 2);
  const uint64_t sign = std::signbit(value) ? layout.sign() : 0;
  if (std::isinf(value)) return sign + infinity;
  if (value == 0) return sign;
  const int exponent = std::max(std::ilogb(value), 1 - layout.bias());
  const auto steps = static_cast<uint64_t>(
      std::nearbyint(std::ldexp(std::fabs(value), layout.mantissa_bits - exponent)));
  // The steps include the leading one, and carry into the exponent if rounding doubled them.
  const auto lower_binades = static_cast<uint64_t>(exponent + layout.bias() - 1);
  return sign + std::min((lower_binades * layout.one()) + steps, infinity);
}

double decode_hif8(uint64_t code) {
  if (code == 0x80) return kNan;
  const double sign = code > 0x80 ? -1 : 1;
  const auto field = [&](int high, int width) {
    return static_cast<int>(code >> (high + 1 - width)) & ((1 << width) - 1);
  };
  const auto value = [&](int sign_bit, int exponent, int mantissa_bits) {
    const double significand =
        1 + std::ldexp(field(mantissa_bits - 1, mantissa_bits), -mantissa_bits);
    return sign * std::ldexp(significand, field(sign_bit, 1) == 1 ? -exponent : exponent);
  };
  if (field(6, 7) == 0x6f) return sign * kInfinity;
  if (field(6, 2) == 0b11) return value(4, 8 + field(3, 3), 1);
  if (field(6, 2) == 0b10) return value(4, 4 + field(3, 2), 2);
  if (field(6, 2) == 0b01) return value(4, 2 + field(3, 1), 3);
  if (field(6, 3) == 0b001) return value(3, 1, 3);
  if (field(6, 4) == 0b0001) return value(3, 0, 3);
  return field(2, 3) == 0 ? 0 : sign * std::ldexp(1, field(2, 3) - 23);
}

int64_t to_signed(uint64_t code, size_t width) {
  return static_cast<int64_t>(code << (64 - width)) >> (64 - width);
}

template <class Float>
Float combine(xfer_op op, Float a, Float b) {
  if (op == XFER_SUM || op == XFER_AVG) return a + b;
  if (op == XFER_PROD) return a * b;
  if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<Float>::quiet_NaN();
  const bool a_is_less = a < b || (a == b && std::signbit(a));
  return a_is_less == (op == XFER_MIN) ? a : b;
}

/// `term(input, index)` gives an operand.
template <class Float, class Term>
Bytes reduce_floats(std::span<const Input> ranks, uint64_t count, xfer_dtype output, xfer_op op,
                    Term term) {
  Bytes result(bytes(output, count));
  // The terms of an average are first divided by the least power of two that is not below their
  // number.
  Float power = 1;
  while (op == XFER_AVG && power < static_cast<Float>(ranks.size())) power *= 2;
  for (uint64_t i = 0; i < count; ++i) {
    auto total = static_cast<Float>(term(ranks.front(), i)) / power;
    for (const Input& input : ranks.subspan(1)) {
      total = combine(op, total, static_cast<Float>(term(input, i)) / power);
    }
    if (op == XFER_AVG) total /= static_cast<Float>(ranks.size()) / power;
    set_code(result, output, i, encode(output, total));
  }
  return result;
}

uint64_t reduce_integers(std::span<const Input> ranks, uint64_t index, xfer_dtype type,
                         xfer_op op) {
  const size_t width = bits(type);
  const bool is_signed =
      type == XFER_INT8 || type == XFER_INT16 || type == XFER_INT32 || type == XFER_INT64;
  const auto less = [&](uint64_t a, uint64_t b) {
    return is_signed ? to_signed(a, width) < to_signed(b, width) : a < b;
  };
  if (op == XFER_AVG) {
    __int128_t sum = 0;
    for (const Input& input : ranks) {
      const uint64_t code = code_at(input.elements, type, index);
      sum += is_signed ? __int128_t{to_signed(code, width)} : __int128_t{code};
    }
    return static_cast<uint64_t>(sum / std::ssize(ranks));
  }
  uint64_t total = code_at(ranks.front().elements, type, index);
  for (const Input& input : ranks.subspan(1)) {
    const uint64_t next = code_at(input.elements, type, index);
    switch (op) {
      case XFER_SUM:
      case XFER_AVG: total += next; break;
      case XFER_PROD: total *= next; break;
      case XFER_MAX: total = std::max(total, next, less); break;
      case XFER_MIN: total = std::min(total, next, less); break;
      case XFER_BAND: total &= next; break;
      case XFER_BOR: total |= next; break;
      case XFER_BXOR: total ^= next; break;
    }
    total &= ~uint64_t{0} >> (64 - width);
  }
  return total;
}

}  // namespace

size_t bits(xfer_dtype type) {
  switch (type) {
    case XFER_INT4:
    case XFER_E2M1: return 4;
    case XFER_INT16:
    case XFER_UINT16:
    case XFER_FP16:
    case XFER_BF16: return 16;
    case XFER_INT32:
    case XFER_UINT32:
    case XFER_FP32: return 32;
    case XFER_INT64:
    case XFER_UINT64:
    case XFER_FP64: return 64;
    default: return 8;
  }
}

size_t bytes(xfer_dtype type, uint64_t count) { return ((count * bits(type)) + 7) / 8; }

double decode(xfer_dtype type, uint64_t code) {
  switch (type) {
    case XFER_INT4:
    case XFER_INT8: return static_cast<double>(to_signed(code, bits(type)));
    case XFER_E2M1: return decode_finite({2, 1}, code);
    case XFER_E4M3: return code % 0x80 == 0x7f ? kNan : decode_finite({4, 3}, code);
    case XFER_E5M2: return decode_ieee({5, 2}, code);
    case XFER_HIF8: return decode_hif8(code);
    case XFER_E8M0: return code == 0xff ? kNan : std::ldexp(1, static_cast<int>(code) - 127);
    case XFER_FP16: return decode_ieee(kFp16, code);
    case XFER_BF16: return decode_ieee(kBf16, code);
    case XFER_FP32: return std::bit_cast<float>(static_cast<uint32_t>(code));
    case XFER_FP64: return std::bit_cast<double>(code);
    default: throw std::invalid_argument("this type is not decoded");
  }
}

uint64_t encode(xfer_dtype type, double value) {
  switch (type) {
    case XFER_FP16: return encode_ieee(kFp16, value);
    case XFER_BF16: return encode_ieee(kBf16, value);
    case XFER_FP32:
      return std::isnan(value) ? 0x7fc00000 : std::bit_cast<uint32_t>(static_cast<float>(value));
    case XFER_FP64: return std::isnan(value) ? 0x7ff8000000000000 : std::bit_cast<uint64_t>(value);
    default: throw std::invalid_argument("this type is not encoded");
  }
}

uint64_t code_at(std::span<const std::byte> array, xfer_dtype type, uint64_t index) {
  if (bits(type) == 4) return std::to_integer<uint64_t>(array[index / 2]) >> (index % 2 * 4) & 0xf;
  const size_t size = bits(type) / 8;
  uint64_t code = 0;
  for (size_t i = 0; i < size; ++i) {
    code = code << 8 | std::to_integer<uint64_t>(array[((index + 1) * size) - 1 - i]);
  }
  return code;
}

void set_code(std::span<std::byte> array, xfer_dtype type, uint64_t index, uint64_t code) {
  if (bits(type) == 4) {
    const uint64_t shift = index % 2 * 4;
    array[index / 2] &= static_cast<std::byte>(0xf0 >> shift);
    array[index / 2] |= static_cast<std::byte>((code & 0xf) << shift);
    return;
  }
  const size_t size = bits(type) / 8;
  for (size_t i = 0; i < size; ++i) {
    array[(index * size) + i] = static_cast<std::byte>(code >> (8 * i));
  }
}

Bytes all_reduce(std::span<const Input> ranks, uint64_t count, xfer_dtype type, xfer_op op) {
  const auto term = [&](const Input& input, uint64_t i) {
    return decode(type, code_at(input.elements, type, i));
  };
  if (type == XFER_FP64) return reduce_floats<double>(ranks, count, type, op, term);
  if (type == XFER_FP32 || type == XFER_FP16 || type == XFER_BF16) {
    return reduce_floats<float>(ranks, count, type, op, term);
  }
  Bytes result(bytes(type, count));
  for (uint64_t i = 0; i < count; ++i) {
    set_code(result, type, i, reduce_integers(ranks, i, type, op));
  }
  return result;
}

std::vector<float> group_scales(std::span<const std::byte> stored, uint64_t count,
                                xfer_quant format) {
  const size_t lead = tensor_scale_bytes(format, count);
  std::vector<float> scales;
  for (uint64_t group = 0; group * format.group_size < count; ++group) {
    scales.push_back(static_cast<float>(
        decode(format.scale, code_at(stored.subspan(lead), format.scale, group))));
    if (lead > 0)
      scales.back() *= static_cast<float>(decode(XFER_FP32, code_at(stored, XFER_FP32, 0)));
  }
  return scales;
}

Bytes quant_all_reduce(std::span<const Input> ranks, uint64_t count, xfer_quant format,
                       xfer_dtype output, xfer_op op) {
  // Decoding is slow, so each code and each scale is decoded once.
  std::array<float, 256> values{};
  for (uint64_t code = 0; code < (bits(format.element) == 4 ? 16U : 256U); ++code) {
    values[code] = static_cast<float>(decode(format.element, code));
  }
  std::vector<std::vector<float>> scales;
  scales.reserve(ranks.size());
  for (const Input& input : ranks) scales.push_back(group_scales(input.scales, count, format));
  return reduce_floats<float>(ranks, count, output, op, [&](const Input& input, uint64_t i) {
    return values[code_at(input.elements, format.element, i)] *
           scales[&input - ranks.data()][i / format.group_size];
  });
}

}  // namespace xfer::reference
