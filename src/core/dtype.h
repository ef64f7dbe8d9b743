#pragma once

// The data types and reduction ops: their names, sizes and valid uses.

#include <xfer/xfer.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/sizes.h"

namespace xfer::impl {

inline constexpr std::array kAllTypes = {
    XFER_INT8,  XFER_UINT8,  XFER_INT16, XFER_UINT16, XFER_INT32, XFER_UINT32,
    XFER_INT64, XFER_UINT64, XFER_FP16,  XFER_BF16,   XFER_FP32,  XFER_FP64,
    XFER_INT4,  XFER_E2M1,   XFER_E4M3,  XFER_E5M2,   XFER_HIF8,  XFER_E8M0};
inline constexpr std::array kAllOps = {XFER_SUM, XFER_PROD, XFER_MAX, XFER_MIN,
                                       XFER_AVG, XFER_BAND, XFER_BOR, XFER_BXOR};

/// The types that can be reduced as they are, without scales.
inline constexpr auto kPlainTypes = std::span(kAllTypes).first<XFER_FP64 + 1>();

constexpr bool is_plain_integer(xfer_dtype type) { return type <= XFER_UINT64; }

/// The ops that apply to a plain type.
constexpr std::span<const xfer_op> ops_for(xfer_dtype type) {
  return std::span(kAllOps).first(is_plain_integer(type) ? kAllOps.size() : XFER_AVG + 1);
}

inline constexpr std::array<uint8_t, kAllTypes.size()> kBitsOfType = {
    8, 8, 16, 16, 32, 32, 64, 64, 16, 16, 32, 64, 4, 4, 8, 8, 8, 8};

constexpr uint32_t bits_of(xfer_dtype type) { return kBitsOfType[type]; }

/// Counts stay at or under this, so that sizes in bits fit 64 bits.
inline constexpr uint64_t kMaxCount = uint64_t{1} << 56;

constexpr uint64_t bytes_of(xfer_dtype type, uint64_t count) {
  return divide_up(count * bits_of(type), 8);
}

/// Returns "unknown" for a value outside the enum.
std::string_view name_of(xfer_dtype type);
std::string_view name_of(xfer_op op);

[[noreturn]] void fail_choice(std::string_view what, xfer_dtype type,
                              std::span<const xfer_dtype> valid);
[[noreturn]] void fail_choice(std::string_view what, xfer_op op, std::span<const xfer_op> valid);

/// Throws an error that names the value and the choices, unless `value` is in `valid`.
template <class Enum>
void require_one_of(std::string_view what, Enum value,
                    std::span<const std::type_identity_t<Enum>> valid) {
  // Most lists are in the order of the values, from 0.
  if (const auto index = static_cast<size_t>(value); index < valid.size() && valid[index] == value)
    return;
  if (std::ranges::find(valid, value) == valid.end()) fail_choice(what, value, valid);
}

}  // namespace xfer::impl
