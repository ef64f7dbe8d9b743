#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>
#include <xfer/xfer.hpp>

#include "reference/reference.h"

namespace xfer::test {

using reference::Bytes;
using reference::Input;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

inline constexpr std::array kElements = {XFER_INT8, XFER_INT4, XFER_E2M1,
                                         XFER_E4M3, XFER_E5M2, XFER_HIF8};
inline constexpr std::array kOutputs = {XFER_FP32, XFER_FP16, XFER_BF16};
inline constexpr std::array kQuantOps = {XFER_SUM, XFER_MAX, XFER_MIN};
inline constexpr xfer_quant kInt8 = {XFER_INT8, XFER_FP32, 128};
inline constexpr xfer_quant kNvfp4 = {XFER_E2M1, XFER_E4M3, 16};

/// Every combination of element type, scale type and group size, and NVFP4.
std::vector<xfer_quant> all_formats();
/// Every plain type with every op that it takes.
std::vector<std::pair<xfer_dtype, xfer_op>> all_plain_reductions();
std::string describe(xfer_quant format, xfer_dtype output, xfer_op op, uint64_t count);

Bytes random_bytes(size_t count, uint64_t seed);

/// An input for each rank: random codes, with scales near 1.
std::vector<Input> random_quantized(int ranks, xfer_quant format, uint64_t count, uint64_t seed);

/// An input for each rank: integers with random bits, or floats that are near 1 or special.
std::vector<Input> random_plain(int ranks, xfer_dtype type, uint64_t count, uint64_t seed);

/// every_code() makes an input for each rank: every element code under each of 256 scales, which
/// are all e8m0 values or fp32 values of every exponent. Each run of codes also appears without its
/// non-finite codes, because kernels may take another path then.
inline constexpr uint64_t kEveryCodeCount = uint64_t{256} * 512;
std::vector<Input> every_code(int ranks, xfer_quant format);

testing::AssertionResult same_bits(std::span<const std::byte> found,
                                   std::span<const std::byte> expected, xfer_dtype type);

enum class Where : uint8_t {
  kHeap,  ///< At an odd address.
  kXfer,
  kDevice,
};

inline constexpr std::array kEverywhere = {Where::kHeap, Where::kXfer, Where::kDevice};

/// An array in a chosen kind of memory, between guard bytes. `device` wraps around the device
/// count.
class Placed {
 public:
  Placed(const Bytes& contents, Where where, int device = 0);
  /// Filled with a pattern.
  Placed(size_t bytes, Where where, int device = 0);

  std::span<std::byte> span() const { return whole_.subspan(lead_, size_); }
  std::byte* data() const { return span().data(); }
  void write(const Bytes& contents) const;
  /// Fails the test if a guard byte has changed.
  Bytes read() const;

 private:
  size_t lead_;
  size_t size_;
  Bytes heap_;
  Buffer<std::byte> allocated_;
  std::span<std::byte> whole_;
};

}  // namespace xfer::test
