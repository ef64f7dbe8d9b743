#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/operation.h"

namespace xfer::bench {

/// An operation's communication pattern: whose input ends up where.
enum class Pattern : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kGather,
  kScatter,
  kAllGather,
  kAllToAll,
  kRing,
  kBarrier,
  kDispatch,
  kCombine,
  // These need no communicator.
  kPut,
  kGet,
  kStore,
};

/// An operation that xfer-bench can time.
struct Operation {
  enum Form : uint8_t { kPlain, kQuantized, kVarying };

  std::string_view name;
  Pattern pattern = Pattern::kBarrier;
  Form form = kPlain;
  std::string_view with_mpi;

  bool is_quantized() const { return form == kQuantized; }
  bool is_one_sided() const { return pattern >= Pattern::kPut; }
  bool is_routed() const { return pattern == Pattern::kDispatch || pattern == Pattern::kCombine; }
  bool reduces() const { return pattern <= Pattern::kReduceScatter; }
  bool has_root() const {
    return pattern == Pattern::kReduce ||
           (pattern >= Pattern::kBroadcast && pattern <= Pattern::kScatter);
  }
  bool can_compress() const {
    if (pattern == Pattern::kAllToAll || is_routed()) return true;
    return form == kPlain &&
           (pattern == Pattern::kAllReduce || pattern == Pattern::kReduceScatter ||
            pattern == Pattern::kBroadcast || pattern == Pattern::kAllGather);
  }
  bool has_in_place_form() const { return !is_quantized() && pattern < Pattern::kRing; }
};

inline constexpr std::array<Operation, 20> kOperations = {{
    {name_of(impl::Operation::kQuantAllReduce), Pattern::kAllReduce, Operation::kQuantized,
     "xfer's dequantize, then MPI_Allreduce, in place if that is faster"},
    {name_of(impl::Operation::kQuantReduceScatter), Pattern::kReduceScatter, Operation::kQuantized,
     "xfer's dequantize, then MPI_Reduce_scatter_block"},
    {name_of(impl::Operation::kAllReduce), Pattern::kAllReduce, Operation::kPlain, "MPI_Allreduce"},
    {name_of(impl::Operation::kReduce), Pattern::kReduce, Operation::kPlain, "MPI_Reduce"},
    {name_of(impl::Operation::kReduceScatter), Pattern::kReduceScatter, Operation::kPlain,
     "MPI_Reduce_scatter_block"},
    {name_of(impl::Operation::kReduceScatterV), Pattern::kReduceScatter, Operation::kVarying,
     "MPI_Reduce_scatter"},
    {name_of(impl::Operation::kBroadcast), Pattern::kBroadcast, Operation::kPlain, "MPI_Bcast"},
    {name_of(impl::Operation::kGather), Pattern::kGather, Operation::kPlain, "MPI_Gather"},
    {name_of(impl::Operation::kScatter), Pattern::kScatter, Operation::kPlain, "MPI_Scatter"},
    {name_of(impl::Operation::kAllGather), Pattern::kAllGather, Operation::kPlain, "MPI_Allgather"},
    {name_of(impl::Operation::kAllGatherV), Pattern::kAllGather, Operation::kVarying,
     "MPI_Allgatherv"},
    {name_of(impl::Operation::kAllToAll), Pattern::kAllToAll, Operation::kPlain, "MPI_Alltoall"},
    {name_of(impl::Operation::kAllToAllV), Pattern::kAllToAll, Operation::kVarying,
     "MPI_Alltoallv"},
    {"sendrecv", Pattern::kRing, Operation::kPlain, "MPI_Sendrecv"},
    {name_of(impl::Operation::kBarrier), Pattern::kBarrier, Operation::kPlain, "MPI_Barrier"},
    {name_of(impl::Operation::kDispatch), Pattern::kDispatch, Operation::kPlain,
     "MPI_Alltoallv of the routes and of each token once for each rank, with xfer's kernels"},
    {name_of(impl::Operation::kCombine), Pattern::kCombine, Operation::kPlain,
     "MPI_Alltoallv of the rows, with xfer's kernels"},
    {"put", Pattern::kPut, Operation::kPlain, ""},
    {"get", Pattern::kGet, Operation::kPlain, ""},
    {"store", Pattern::kStore, Operation::kPlain, ""},
}};

}  // namespace xfer::bench
