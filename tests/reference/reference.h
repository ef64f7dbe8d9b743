#pragma once

// What the collectives must compute, one element at a time and straight from the definitions. It
// shares no code with the library.

#include <xfer/xfer.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace xfer::reference {

using Bytes = std::vector<std::byte>;

size_t bits(xfer_dtype type);
size_t bytes(xfer_dtype type, uint64_t count);

/// The value of a code of any floating-point type, int8 or int4.
double decode(xfer_dtype type, uint64_t code);

/// The nearest fp16, bf16, fp32 or fp64, ties to even. NaN gives the canonical one.
uint64_t encode(xfer_dtype type, double value);

uint64_t code_at(std::span<const std::byte> array, xfer_dtype type, uint64_t index);
void set_code(std::span<std::byte> array, xfer_dtype type, uint64_t index, uint64_t code);

/// One rank's input. A plain one has no scales.
struct Input {
  Bytes elements;
  Bytes scales;
};

/// The bytes that precede the groups' scales: NVFP4's tensor scale.
inline size_t tensor_scale_bytes(xfer_quant format, uint64_t count) {
  return format.scale == XFER_E4M3 && count > 0 ? 4 : 0;
}

/// What each group's elements are multiplied by.
std::vector<float> group_scales(std::span<const std::byte> stored, uint64_t count,
                                xfer_quant format);

Bytes all_reduce(std::span<const Input> ranks, uint64_t count, xfer_dtype type, xfer_op op);

Bytes quant_all_reduce(std::span<const Input> ranks, uint64_t count, xfer_quant format,
                       xfer_dtype output, xfer_op op);

}  // namespace xfer::reference
