#include "workloads/random_data.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>

namespace xfer::bench {
namespace {

enum class Grid : uint8_t { kNone, kSixtyFourths, kPowersOfTwo };

reference::Bytes random_bytes(std::mt19937_64& random, size_t count) {
  reference::Bytes bytes(impl::round_up(count, sizeof(uint64_t)));
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(count);
  return bytes;
}

/// Zeroes the codes of 8-bit floats whose magnitudes are out of bounds.
void keep_within(reference::Bytes& codes, xfer_dtype type, double lowest, double highest) {
  if (reference::bits(type) != 8 || type == XFER_INT8) return;
  std::array<std::byte, 256> kept{};
  for (size_t code = 0; code < kept.size(); ++code) {
    const double size = std::abs(reference::decode(type, code));
    kept[code] = static_cast<std::byte>(size >= lowest && size <= highest ? code : 0);
  }
  for (std::byte& code : codes) code = kept[std::to_integer<size_t>(code)];
}

/// Rounds to so few bits that fp32 holds any sum or product of the values exactly.
double coarsened(double value, Grid grid) {
  if (grid == Grid::kPowersOfTwo) {
    return std::copysign(std::exp2(std::round(std::log2(std::max(std::abs(value), 0.5)))), value);
  }
  return grid == Grid::kSixtyFourths ? std::round(value * 64) / 64 : value;
}

reference::Bytes random_floats(std::mt19937_64& random, xfer_dtype type, uint64_t count,
                               double lowest, double highest, Grid grid) {
  std::uniform_real_distribution<double> value(lowest, highest);
  reference::Bytes bytes(reference::bytes(type, count));
  for (uint64_t i = 0; i < count; ++i) {
    const double drawn = coarsened(value(random), grid);
    const uint64_t code =
        type == XFER_E8M0 ? 127 + std::ilogb(drawn) : reference::encode(type, drawn);
    reference::set_code(bytes, type, i, code);
  }
  return bytes;
}

/// The tensor scale depends on the rank alone, so all blocks have the same.
reference::Bytes random_nvfp4_scales(std::mt19937_64& random, int rank, uint64_t groups,
                                     bool coarse) {
  reference::Bytes scales(impl::kTensorScaleBytes);
  reference::set_code(scales, XFER_FP32, 0,
                      reference::encode(XFER_FP32, coarse ? 1 : 0.01 / (rank + 1)));
  for (uint64_t group = 0; group < groups; ++group)  // From 1/2 to under 4.
    scales.push_back(static_cast<std::byte>((0x30 + (random() % 24)) & (coarse ? 0x78 : 0x7f)));
  return scales;
}

}  // namespace

reference::Input random_block(const Variant& variant, uint64_t seed, int rank, uint64_t block,
                              uint64_t count) {
  std::seed_seq sequence{seed, static_cast<uint64_t>(rank), block};
  std::mt19937_64 random(sequence);
  const impl::Encoding& encoding = variant.input;
  const xfer_dtype type = encoding.element;
  const bool coarse = variant.in_any_order && variant.op != XFER_MAX && variant.op != XFER_MIN;
  if (type >= XFER_FP16 && type <= XFER_FP64) {
    const Grid grid = variant.op == XFER_PROD ? Grid::kPowersOfTwo : Grid::kSixtyFourths;
    return {random_floats(random, type, count, -2, 2, coarse ? grid : Grid::kNone), {}};
  }

  reference::Input input;
  // The scales have a generator of their own, so that they do not depend on the count.
  std::mt19937_64 random_for_scales(random());
  input.elements = random_bytes(random, encoding.element_bytes(count));
  const uint64_t groups = encoding.is_quantized() ? impl::divide_up(count, encoding.group) : 0;
  if (encoding.is_nvfp4()) {
    input.scales = random_nvfp4_scales(random_for_scales, rank, groups, coarse);
  } else if (encoding.is_quantized()) {
    keep_within(input.elements, type, coarse ? 0x1p-3 : 0, coarse ? 0x1p5 : 0x1p100);
    input.scales = coarse ? random_floats(random_for_scales, encoding.scale, groups, 0.5, 2,
                                          Grid::kPowersOfTwo)
                          : random_floats(random_for_scales, encoding.scale, groups, 0x1p-10,
                                          0x1p-5, Grid::kNone);
  }
  return input;
}

uint64_t count_differences(std::span<const std::byte> found, std::span<const std::byte> expected,
                           xfer_dtype type, uint64_t count) {
  if (std::ranges::equal(found, expected)) return 0;
  uint64_t wrong = 0;
  for (uint64_t i = 0; i < count; ++i) {
    if (reference::code_at(found, type, i) != reference::code_at(expected, type, i)) ++wrong;
  }
  return wrong;
}

}  // namespace xfer::bench
