#pragma once

// The encoder's oracle. It searches the decoded values of all codes, and shares no code with the
// library's bit arithmetic.

#include <span>
#include <vector>

#include "support/arrays.h"

namespace xfer::test {

using Floats = std::vector<float>;

inline constexpr std::array kFormatNames = {"int8",  "int4",       "e4m3",  "e5m2", "hif8",
                                            "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"};

/// The magnitudes that the encoder may emit, in order.
Floats magnitudes_of(xfer_dtype element);

/// Rounds to nearest. No finite value decodes to infinity in `type`.
Input quantized(std::span<const float> values, xfer_quant format, xfer_dtype type = XFER_FP32,
                bool follows_ocp = false);

Floats dequantized(const Input& input, size_t count, xfer_quant format);

/// What a compressed call makes of `values`, in which each 512 elements are an NVFP4 tensor.
Floats compressed(std::span<const float> values, xfer_quant format, xfer_dtype type = XFER_FP32);

/// These round floats to `type`, and convert them back.
Bytes to_type(std::span<const float> values, xfer_dtype type);
Floats from_type(std::span<const std::byte> bytes, xfer_dtype type);

/// Standard normal values that are representable in `type`.
Floats normal_values(size_t count, uint64_t seed, xfer_dtype type = XFER_FP32);

/// The L2 norm of the difference, divided by the L2 norm of `exact`.
double relative_error(std::span<const float> found, std::span<const float> exact);

}  // namespace xfer::test
