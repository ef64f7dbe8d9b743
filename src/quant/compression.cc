#include "quant/compression.h"

#include "core/error.h"

namespace xfer::impl {
namespace {

bool is_second(std::string_view what, int value, std::string_view first, std::string_view second) {
  if (value == 0 || value == 1) return value == 1;
  fail(XFER_INVALID_ARGUMENT, "{} is not a valid {}; choose {} or {}", value, what, first, second);
}

}  // namespace

Compression Compression::checked(const xfer_compression* how) {
  return {Encoding::quantized(how->format),
          is_second("rounding", how->rounding, "XFER_NEAREST", "XFER_STOCHASTIC"),
          is_second("scale rule", how->scale_rule, "XFER_SCALE_UP", "XFER_SCALE_OCP") &&
              how->format.scale == XFER_E8M0,
          is_second("rotation", how->rotation, "XFER_NO_ROTATION", "XFER_HADAMARD")};
}

std::string describe(const Compression& compression) {
  return describe(compression.format) + (compression.is_stochastic ? ", stochastic" : "") +
         (compression.follows_ocp ? ", OCP scales" : "") + (compression.rotates ? ", rotated" : "");
}

uint64_t random_key(uint64_t seed, uint64_t user) {
  const auto scramble = [](uint64_t word) {  // SplitMix64's.
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
  };
  return scramble(scramble(seed) + ((user + 1) * 0x9e3779b97f4a7c15));
}

}  // namespace xfer::impl
