#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace xfer::bench {

/// Whose input ends up where.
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
  // These need no communicator.
  kPut,
  kGet,
  kStore,
};

struct Operation {
  enum Form : uint8_t { kPlain, kQuantized, kVarying };

  std::string_view name;
  Pattern pattern = Pattern::kBarrier;
  Form form = kPlain;
  std::string_view with_mpi;

  bool is_quantized() const { return form == kQuantized; }
  bool is_one_sided() const { return pattern >= Pattern::kPut; }
  bool reduces() const { return pattern <= Pattern::kReduceScatter; }
  bool has_root() const {
    return pattern == Pattern::kReduce ||
           (pattern >= Pattern::kBroadcast && pattern <= Pattern::kScatter);
  }
  bool can_compress() const {
    if (pattern == Pattern::kAllToAll) return true;
    return form == kPlain &&
           (pattern == Pattern::kAllReduce || pattern == Pattern::kReduceScatter ||
            pattern == Pattern::kBroadcast || pattern == Pattern::kAllGather);
  }
  bool has_in_place_form() const { return !is_quantized() && pattern < Pattern::kRing; }
};

inline constexpr std::array<Operation, 18> kOperations = {{
    {"quant_all_reduce", Pattern::kAllReduce, Operation::kQuantized,
     "xfer's dequantize, then MPI_Allreduce in place"},
    {"quant_reduce_scatter", Pattern::kReduceScatter, Operation::kQuantized,
     "xfer's dequantize, then MPI_Reduce_scatter_block"},
    {"all_reduce", Pattern::kAllReduce, Operation::kPlain, "MPI_Allreduce"},
    {"reduce", Pattern::kReduce, Operation::kPlain, "MPI_Reduce"},
    {"reduce_scatter", Pattern::kReduceScatter, Operation::kPlain, "MPI_Reduce_scatter_block"},
    {"reduce_scatterv", Pattern::kReduceScatter, Operation::kVarying, "MPI_Reduce_scatter"},
    {"broadcast", Pattern::kBroadcast, Operation::kPlain, "MPI_Bcast"},
    {"gather", Pattern::kGather, Operation::kPlain, "MPI_Gather"},
    {"scatter", Pattern::kScatter, Operation::kPlain, "MPI_Scatter"},
    {"all_gather", Pattern::kAllGather, Operation::kPlain, "MPI_Allgather"},
    {"all_gatherv", Pattern::kAllGather, Operation::kVarying, "MPI_Allgatherv"},
    {"all_to_all", Pattern::kAllToAll, Operation::kPlain, "MPI_Alltoall"},
    {"all_to_allv", Pattern::kAllToAll, Operation::kVarying, "MPI_Alltoallv"},
    {"sendrecv", Pattern::kRing, Operation::kPlain, "MPI_Sendrecv"},
    {"barrier", Pattern::kBarrier, Operation::kPlain, "MPI_Barrier"},
    {"put", Pattern::kPut, Operation::kPlain, ""},
    {"get", Pattern::kGet, Operation::kPlain, ""},
    {"store", Pattern::kStore, Operation::kPlain, ""},
}};

}  // namespace xfer::bench
