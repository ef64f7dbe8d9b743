#pragma once

#include <cstdint>
#include <vector>

#include "collectives/operation.h"
#include "quant/kernels.h"
#include "transport/channel.h"

namespace xfer::impl {

inline constexpr int kNoRoot = -1;

/// What all ranks of a collective must agree on. The algorithm depends on nothing else in the call.
struct Shape {
  Operation operation = Operation::kBarrier;
  Reduction reduction;  ///< A plain sum for an operation that only moves data.
  uint64_t count = 0;   ///< As the caller passed it. 0 where counts vary.
  int root = kNoRoot;
  Compression compression;
  bool feeds_back = false;  ///< For a compressed reduction: the ranks have residuals.

  bool operator==(const Shape&) const = default;
};

/// A run of elements.
struct Extent {
  uint64_t first = 0;
  uint64_t count = 0;

  bool operator==(const Extent&) const = default;
};

/// How an array divides into a part for each rank.
class Partition {
 public:
  Partition() = default;
  /// Equal parts, one after another.
  explicit Partition(uint64_t count) : each_(count) {}
  explicit Partition(std::vector<Extent> parts) : parts_(std::move(parts)) {}

  Extent operator[](int rank) const {
    return parts_.empty() ? Extent{rank * each_, each_} : parts_[rank];
  }
  /// How long the array must be.
  uint64_t end(int ranks) const;

  bool operator==(const Partition&) const = default;

 private:
  uint64_t each_ = 0;
  std::vector<Extent> parts_;
};

/// A collective whose arguments have been checked. A buffer that this rank does not use is empty.
struct Call {
  Shape shape;
  Parts input;  ///< Elements, and scales if they are quantized.
  Buffer output;
  // For the operations that divide them.
  Partition input_parts;
  Partition output_parts;
  // For a compressed one.
  Buffer residual;
  uint64_t seed = 0;
  bool is_traced = true;
};

/// For a call that the library makes for itself.
inline Call untraced(Call call) {
  call.is_traced = false;
  return call;
}

}  // namespace xfer::impl
