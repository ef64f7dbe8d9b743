#pragma once

// How arrays are laid out: plain, or quantized in groups that each have a scale.

#include <xfer/xfer.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/dtype.h"

namespace xfer::impl {

inline constexpr std::array kQuantElements = {XFER_INT8, XFER_INT4, XFER_E2M1,
                                              XFER_E4M3, XFER_E5M2, XFER_HIF8};
inline constexpr std::array kQuantScales = {XFER_FP32, XFER_E8M0};
inline constexpr std::array kQuantOutputs = {XFER_FP32, XFER_FP16, XFER_BF16};
inline constexpr std::array kQuantOps = {XFER_SUM, XFER_MAX, XFER_MIN};
inline constexpr std::array kCompressedOps = {XFER_SUM, XFER_AVG, XFER_MAX, XFER_MIN};

inline constexpr uint32_t kSmallGroup = 32;
inline constexpr uint32_t kLargeGroup = 128;

// NVFP4 has two levels of scales. Its scale array is an fp32 tensor scale, and then the e4m3 scales
// of the groups.
inline constexpr uint32_t kNvfp4Group = 16;
inline constexpr size_t kTensorScaleBytes = sizeof(float);
/// In a compressed call, each span of this many elements has a tensor scale of its own. The bits
/// then do not depend on the chunks, and nothing waits for the maximum of the whole array.
inline constexpr uint32_t kTensorSpan = 512;
inline constexpr size_t kSpanScaleBytes = kTensorScaleBytes + (kTensorSpan / kNvfp4Group);

/// An array's element type and, if it is quantized, its scale type and group size.
struct Encoding {
  xfer_dtype element = XFER_UINT8;
  xfer_dtype scale = XFER_FP32;
  uint32_t group = 0;  ///< 0 for a plain array, which has no scales.
  /// For NVFP4: each kTensorSpan elements are a tensor. Their scale arrays follow each other.
  bool has_spans = false;

  static constexpr Encoding plain(xfer_dtype type) { return {type, XFER_FP32, 0}; }
  /// Throws unless `format` is valid.
  static Encoding quantized(xfer_quant format);

  constexpr bool is_quantized() const { return group != 0; }
  constexpr bool is_nvfp4() const { return group == kNvfp4Group; }
  /// Whether no part of the array can be decoded without the start of its scales.
  constexpr bool has_one_tensor_scale() const { return is_nvfp4() && !has_spans; }
  /// The same format, as a compressed call sends it.
  constexpr Encoding on_wire() const { return {element, scale, group, is_nvfp4()}; }
  /// Parts of an array that begin at multiples of this are encoded as they are in the whole array.
  constexpr uint32_t unit() const { return has_spans ? kTensorSpan : kLargeGroup; }

  constexpr uint64_t element_bytes(uint64_t count) const { return bytes_of(element, count); }
  constexpr uint64_t scale_bytes(uint64_t count) const {
    if (group == 0) return 0;
    if (is_nvfp4()) [[unlikely]] {
      const uint64_t tensors = has_spans ? divide_up(count, kTensorSpan) : std::min(count, 1UL);
      return (tensors * kTensorScaleBytes) + divide_up(count, kNvfp4Group);
    }
    // Dividing by constants keeps a division instruction out of every call.
    return bytes_of(scale, group == kSmallGroup ? divide_up(count, kSmallGroup)
                                                : divide_up(count, kLargeGroup));
  }
  /// Where the scale array of the elements from `first` on begins. `first` begins a group, or a
  /// span. With has_one_tensor_scale(), that array has other bytes in place of its tensor scale.
  constexpr uint64_t scale_offset(uint64_t first) const {
    return has_one_tensor_scale() ? first / kNvfp4Group : scale_bytes(first);
  }
  constexpr uint64_t bytes(uint64_t count) const {
    return element_bytes(count) + scale_bytes(count);
  }
  /// How far element `index` lies into its group.
  constexpr uint32_t offset_in_group(uint64_t index) const {
    return group == 0 ? 0 : static_cast<uint32_t>(index & (group - 1));
  }

  bool operator==(const Encoding&) const = default;
};

/// The format's name, or a list of its parts if it has no name.
std::string describe(const Encoding& encoding);

struct NamedFormat {
  std::string_view name;
  xfer_quant format;
};

inline constexpr std::array<NamedFormat, 9> kNamedFormats = {{
    {"int8", {XFER_INT8, XFER_FP32, kLargeGroup}},
    {"int4", {XFER_INT4, XFER_FP32, kLargeGroup}},
    {"e4m3", {XFER_E4M3, XFER_FP32, kLargeGroup}},
    {"e5m2", {XFER_E5M2, XFER_FP32, kLargeGroup}},
    {"hif8", {XFER_HIF8, XFER_FP32, kLargeGroup}},
    {"mxfp8", {XFER_E4M3, XFER_E8M0, kSmallGroup}},
    {"mxfp8_e5m2", {XFER_E5M2, XFER_E8M0, kSmallGroup}},
    {"mxfp4", {XFER_E2M1, XFER_E8M0, kSmallGroup}},
    {"nvfp4", {XFER_E2M1, XFER_E4M3, kNvfp4Group}},
}};

const NamedFormat& parse_format(std::string_view name);

}  // namespace xfer::impl
