#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/operation.h"
#include "membership/signature.h"
#include "quant/kernels.h"
#include "transport/channel/channel.h"

namespace xfer::impl {

/// The description of a collective, on which all ranks must agree. The choice of algorithm depends
/// on nothing else in the call.
struct CollectiveDesc {
  Operation operation = Operation::kBarrier;
  Reduction reduction;  ///< A plain sum for an operation that only moves data.
  uint64_t count = 0;   ///< As the caller passed it, or a row's length. 0 where counts vary.
  int root = kNoRoot;
  Compression compression;
  bool feeds_back = false;  ///< For a compressed reduction: the ranks have residuals.

  bool operator==(const CollectiveDesc&) const = default;
};

inline Signature signature_of(const CollectiveDesc& desc, uint64_t call, uint32_t epoch) {
  const auto& [plain, output, op] = desc.reduction;
  const Compression& how = desc.compression;
  const Encoding& input = how.is_on() ? how.format : plain;
  const int flags = !how.is_on() ? 0
                                 : Signature::kCompressed |
                                       (how.is_stochastic ? Signature::kStochastic : 0) |
                                       (how.follows_ocp ? Signature::kOcp : 0) |
                                       (how.rotates ? Signature::kRotated : 0) |
                                       (desc.feeds_back ? Signature::kFedBack : 0);
  return {call,
          desc.count,
          epoch,
          desc.root,
          desc.operation,
          static_cast<uint8_t>(input.element),
          static_cast<uint8_t>(input.scale),
          static_cast<uint8_t>(output),
          static_cast<uint16_t>(input.group),
          static_cast<uint8_t>(op),
          static_cast<uint8_t>(flags)};
}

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

struct Routing;

/// What a route, a dispatch or a combine has beyond other calls.
struct RoutedCall {
  std::shared_ptr<Routing> routing;
  // The sizes for which the buffers were checked.
  uint64_t tokens = 0;
  uint64_t rows = 0;
  xfer_dtype id_type = XFER_INT64;     ///< For a route.
  BufferView output_scales;            ///< For a dispatch of quantized rows.
  BufferView weights;                  ///< For a combine.
  xfer_dtype output_type = XFER_FP32;  ///< For a combine.
};

/// A collective whose arguments have been checked. A buffer that this rank does not use is empty.
struct Call {
  CollectiveDesc desc;
  Parts input;  ///< Elements, and scales if they are quantized.
  BufferView output;
  // For the operations whose arrays have a part per rank.
  Partition input_parts;
  Partition output_parts;
  // For a compressed call.
  BufferView residual;
  uint64_t seed = 0;
  bool is_traced = true;
  std::shared_ptr<const RoutedCall> routed;
};

/// Marks a call that the library makes for itself, so that traces leave it out.
inline Call untraced(Call call) {
  call.is_traced = false;
  return call;
}

}  // namespace xfer::impl
