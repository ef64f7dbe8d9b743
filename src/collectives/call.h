#pragma once

// Calls, with their arguments checked. Each function here throws XFER_INVALID_ARGUMENT.

#include <xfer/xfer.h>

#include <cstdint>
#include <string_view>

#include "quant/kernels.h"
#include "transport/channel.h"

namespace xfer::impl {

enum class Operation : uint8_t { kBarrier, kAllReduce, kQuantAllReduce, kQuantReduceScatter };

std::string_view name_of(Operation operation);

/// What all ranks of a collective must agree on. How it runs depends on nothing else in the call.
struct Shape {
  Operation operation = Operation::kBarrier;
  Reduction reduction;
  uint64_t count = 0;  ///< As the caller passed it.

  bool operator==(const Shape&) const = default;
};

struct Call {
  Shape shape;
  Parts input;  ///< Elements, and scales if they are quantized.
  Buffer output;
};

Call all_reduce_call(const void* send, void* recv, uint64_t count, xfer_dtype type, xfer_op op);

/// `x` holds `parts` times `count` elements.
Call quant_call(Operation operation, const void* x, const void* scales, void* recv, uint64_t count,
                int parts, xfer_quant format, xfer_dtype output, xfer_op op);

struct Transfer {
  xfer_direction direction = XFER_SEND;
  Buffer buffer;
  uint64_t count = 0;
  xfer_dtype type = XFER_UINT8;
  int peer = 0;
  int tag = 0;
};

Transfer checked_transfer(const xfer_transfer& transfer, int ranks);

/// Requires that no receive's buffer overlaps another buffer of the batch.
void require_apart(std::span<const Transfer> batch);

/// Throws unless `count` times `parts` is at most kMaxCount.
void require_count(uint64_t count, int parts = 1);

/// Throws if the buffers overlap, saying what to pass `instead`.
void require_apart(std::string_view name, const Buffer& buffer, std::string_view other_name,
                   const Buffer& other, std::string_view instead = "buffers that are apart");

}  // namespace xfer::impl
