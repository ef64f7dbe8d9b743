#include "support/quantizer.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

namespace xfer::test {
namespace {

using reference::decode;
using Codes = std::map<float, uint64_t>;

Codes codes_of(xfer_dtype element) {
  Codes codes;
  for (uint64_t code = 0; code < uint64_t{1} << (reference::bits(element) - 1); ++code) {
    const auto value = static_cast<float>(decode(element, code));
    if (std::isfinite(value) && (element != XFER_HIF8 || value <= 15)) codes[value] = code;
  }
  return codes;
}

float scale_for(float largest, float target, xfer_dtype type, bool follows_ocp) {
  if (type == XFER_FP32) return largest == 0 ? 0 : std::max(largest / target, 0x1p-126F);
  int exponent = largest == 0 ? -127 : std::ilogb(largest) - std::ilogb(target);
  if (!follows_ocp && std::ldexp(double{target}, exponent) < largest) ++exponent;
  return std::ldexp(1.0F, std::max(exponent, -127));
}

Codes::const_iterator nearest(const Codes& codes, float magnitude, xfer_dtype element) {
  const auto above = codes.lower_bound(magnitude);
  if (above == codes.begin()) return above;
  const auto below = std::prev(above);
  if (above == codes.end()) return below;
  const double middle = (double{below->first} + above->first) / 2;
  const bool tie_goes_up = element == XFER_HIF8 || above->second % 2 == 0;
  return magnitude > middle || (magnitude == middle && tie_goes_up) ? above : below;
}

uint64_t negated(uint64_t code, xfer_dtype element) {
  const uint64_t sign = uint64_t{1} << (reference::bits(element) - 1);
  if (element == XFER_INT8 || element == XFER_INT4) return (2 * sign - code) % (2 * sign);
  return element == XFER_HIF8 && code == 0 ? 0 : code + sign;
}

}  // namespace

Floats magnitudes_of(xfer_dtype element) {
  Floats all;
  for (const auto& [value, code] : codes_of(element)) all.push_back(value);
  return all;
}

Input quantized(std::span<const float> values, xfer_quant format, xfer_dtype type,
                bool follows_ocp) {
  const auto [element, scale_type, group] = format;
  const Codes codes = codes_of(element);
  Input result{Bytes(reference::bytes(element, values.size())),
               Bytes(reference::bytes(scale_type, (values.size() + group - 1) / group))};
  for (size_t first = 0; first < values.size(); first += group) {
    const auto own = values.subspan(first, std::min<size_t>(group, values.size() - first));
    if (!std::ranges::all_of(own, [](float value) { return std::isfinite(value); })) {
      reference::set_code(result.scales, scale_type, first / group,
                          scale_type == XFER_FP32 ? 0x7fc00000 : 0xff);
      continue;
    }
    float largest = 0;
    for (const float value : own) largest = std::max(largest, std::abs(value));
    const float scale = scale_for(largest, codes.rbegin()->first, scale_type, follows_ocp);
    reference::set_code(
        result.scales, scale_type, first / group,
        scale_type == XFER_FP32 ? reference::encode(XFER_FP32, scale) : std::ilogb(scale) + 127);
    for (size_t i = 0; i < own.size(); ++i) {
      auto code = nearest(codes, largest == 0 ? 0 : std::abs(own[i]) / scale, element);
      while (largest > 1e4 &&
             std::isinf(decode(type, reference::encode(type, code->first * scale))))
        --code;
      reference::set_code(result.elements, element, first + i,
                          std::signbit(own[i]) ? negated(code->second, element) : code->second);
    }
  }
  return result;
}

Floats dequantized(const Input& input, size_t count, xfer_quant format) {
  return from_type(reference::quant_all_reduce({&input, 1}, count, format, XFER_FP32, XFER_SUM),
                   XFER_FP32);
}

Bytes to_type(std::span<const float> values, xfer_dtype type) {
  Bytes bytes(reference::bytes(type, values.size()));
  for (size_t i = 0; i < values.size(); ++i)
    reference::set_code(bytes, type, i, reference::encode(type, values[i]));
  return bytes;
}

Floats from_type(std::span<const std::byte> bytes, xfer_dtype type) {
  Floats values(bytes.size() / reference::bytes(type, 1));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>(decode(type, reference::code_at(bytes, type, i)));
  return values;
}

Floats normal_values(size_t count, uint64_t seed, xfer_dtype type) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(random);
  return type == XFER_FP32 ? values : from_type(to_type(values, type), type);
}

double relative_error(std::span<const float> found, std::span<const float> exact) {
  double noise = 0;
  double signal = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    noise += std::pow(double{found[i]} - exact[i], 2);
    signal += std::pow(double{exact[i]}, 2);
  }
  return std::sqrt(noise / signal);
}

}  // namespace xfer::test
