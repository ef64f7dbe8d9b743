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

/// The largest magnitude, or NaN if one is not finite.
float largest_in(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    if (!std::isfinite(value)) return NAN;
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

std::span<const float> run_of(std::span<const float> values, size_t first, size_t most) {
  return values.subspan(first, std::min(most, values.size() - first));
}

float tensor_scale_of(std::span<const float> values) {
  float largest = 0;
  for (size_t first = 0; first < values.size(); first += kNvfp4.group_size)
    largest = std::fmax(largest, largest_in(run_of(values, first, kNvfp4.group_size)));
  return largest == 0 ? 0 : std::max(largest / 2688, 0x1p-117F);
}

/// A group's scale, and its code.
std::pair<float, uint64_t> group_scale(float largest, float target, xfer_dtype type,
                                       bool follows_ocp, float tensor_scale) {
  if (type == XFER_E4M3) {
    static const Codes kCodes = codes_of(XFER_E4M3);
    if (largest == 0) return {0, 0};
    const auto code = nearest(kCodes, std::max(largest / target / tensor_scale, 0x1p-9F), type);
    return {tensor_scale * code->first, code->second};
  }
  const float scale = scale_for(largest, target, type, follows_ocp);
  return {scale, type == XFER_FP32 ? reference::encode(XFER_FP32, scale) : std::ilogb(scale) + 127};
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
  const size_t lead = reference::tensor_scale_bytes(format, values.size());
  Input result{Bytes(reference::bytes(element, values.size())),
               Bytes(lead + reference::bytes(scale_type, (values.size() + group - 1) / group))};
  const float tensor_scale = lead > 0 ? tensor_scale_of(values) : 1;
  if (lead > 0)
    reference::set_code(result.scales, XFER_FP32, 0, reference::encode(XFER_FP32, tensor_scale));
  const std::span scales = std::span(result.scales).subspan(lead);
  for (size_t first = 0; first < values.size(); first += group) {
    const auto own = run_of(values, first, group);
    const float largest = largest_in(own);
    if (std::isnan(largest)) {
      const uint64_t byte = scale_type == XFER_E8M0 ? 0xff : 0x7f;
      reference::set_code(scales, scale_type, first / group,
                          scale_type == XFER_FP32 ? 0x7fc00000 : byte);
      continue;
    }
    const auto [scale, scale_code] =
        group_scale(largest, codes.rbegin()->first, scale_type, follows_ocp, tensor_scale);
    reference::set_code(scales, scale_type, first / group, scale_code);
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

Floats compressed(std::span<const float> values, xfer_quant format, xfer_dtype type) {
  const size_t span = format.scale == XFER_E4M3 ? 512 : values.size();
  Floats all;
  for (size_t first = 0; first < values.size(); first += span) {
    const auto own = run_of(values, first, span);
    std::ranges::copy(dequantized(quantized(own, format, type), own.size(), format),
                      std::back_inserter(all));
  }
  return all;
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
