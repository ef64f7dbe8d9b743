#pragma once

#include <cstdint>

#include "command/options.h"
#include "reference/reference.h"

namespace xfer::bench {

/// Inputs are generated in blocks, so that any rank can generate any part of any rank's input.
inline constexpr uint64_t kBlockElements = 1 << 16;

/// The first `count` elements of a block. They are finite, and small enough that results are too.
reference::Input random_block(const Variant& variant, uint64_t seed, int rank, uint64_t block,
                              uint64_t count);

/// How many of `count` elements differ in any bit.
uint64_t count_differences(std::span<const std::byte> found, std::span<const std::byte> expected,
                           xfer_dtype type, uint64_t count);

}  // namespace xfer::bench
