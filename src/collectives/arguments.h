#pragma once

// Checks the C interface's arguments and builds a Call. Errors are thrown as XFER_INVALID_ARGUMENT.

#include <xfer/xfer.h>

#include <cstdint>
#include <string_view>

#include "collectives/call.h"
#include "membership/topology.h"

namespace xfer::impl {

/// The parts of an array must start on whole bytes.
inline constexpr std::array kMovableTypes = [] {
  std::array<xfer_dtype, kAllTypes.size() - 2> types{};
  std::ranges::copy_if(kAllTypes, types.begin(),
                       [](xfer_dtype type) { return bits_of(type) >= 8; });
  return types;
}();

/// The arguments that the plain collectives share.
struct Arguments {
  const void* send = nullptr;
  void* recv = nullptr;
  uint64_t count = 0;
  xfer_dtype type = XFER_UINT8;
  xfer_op op = XFER_SUM;
};

/// The count and displacement of each rank's part. Null displacements mean contiguous parts.
struct Counts {
  const uint64_t* counts;
  const uint64_t* displacements;
};

/// For all_reduce, reduce_scatter, all_gather and all_to_all.
Call plain_call(Operation operation, const Topology& ranks, const Arguments& arguments);

/// For broadcast, reduce, gather and scatter.
Call rooted_call(Operation operation, const Topology& ranks, const Arguments& arguments, int root);

Call reduce_scatterv_call(const Topology& ranks, const Arguments& arguments, Counts sent);
Call all_gatherv_call(const Topology& ranks, const Arguments& arguments, Counts received);
Call all_to_allv_call(const Topology& ranks, const Arguments& arguments, Counts sent,
                      Counts received);

/// `arguments.send` is x, and `arguments.type` the output's type.
Call quant_call(Operation operation, const Topology& ranks, const Arguments& arguments,
                const void* scales, xfer_quant format);

/// Turns a plain call into one that sends its floats quantized.
Call compressed(Call call, const Topology& ranks, const xfer_compression* given);

/// Returns the residual of `how`, checked against an `input` of `count` elements. Empty if none.
BufferView locate_residual(const xfer_compression& how, const BufferView& input, uint64_t count);

/// Throws unless both are on the host, or on one device.
void require_together(std::string_view name, const BufferView& buffer, std::string_view other_name,
                      const BufferView& other);

/// Throws unless `count` times `parts` is at most kMaxCount.
void require_count(uint64_t count, int parts = 1);

void require_rank(std::string_view name, int rank, int ranks);

/// Throws if the buffers overlap, saying what to pass `instead`.
void require_apart(std::string_view name, const BufferView& buffer, std::string_view other_name,
                   const BufferView& other, std::string_view instead = "buffers that are apart");

}  // namespace xfer::impl
