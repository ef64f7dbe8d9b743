#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace xfer::impl {

inline constexpr int kNoRoot = -1;

enum class Operation : uint8_t {
  kBarrier,
  kAllReduce,
  kQuantAllReduce,
  kQuantReduceScatter,
  kReduce,
  kReduceScatter,
  kReduceScatterV,
  kBroadcast,
  kAllGather,
  kAllGatherV,
  kAllToAll,
  kAllToAllV,
  kGather,
  kScatter,
  kRoute,
  kDispatch,
  kCombine,
  kStreamSetUp,  ///< The library makes it, before the first collective on an asynchronous stream.
};

/// The operation's name in errors, traces and xfer-bench.
constexpr std::string_view name_of(Operation operation) {
  constexpr std::array<std::string_view, 18> kNames = {"barrier",
                                                       "all_reduce",
                                                       "quant_all_reduce",
                                                       "quant_reduce_scatter",
                                                       "reduce",
                                                       "reduce_scatter",
                                                       "reduce_scatterv",
                                                       "broadcast",
                                                       "all_gather",
                                                       "all_gatherv",
                                                       "all_to_all",
                                                       "all_to_allv",
                                                       "gather",
                                                       "scatter",
                                                       "route",
                                                       "dispatch",
                                                       "combine",
                                                       "a collective on an asynchronous stream"};
  const auto index = static_cast<size_t>(operation);
  return index < kNames.size() ? kNames[index] : "an unknown operation";
}

constexpr bool takes_op(Operation operation) {
  return operation >= Operation::kAllReduce && operation <= Operation::kReduceScatterV;
}

/// Whether the result is the whole array. The other reductions scatter it among the ranks.
constexpr bool reduces_whole_array(Operation operation) {
  return operation == Operation::kAllReduce || operation == Operation::kQuantAllReduce ||
         operation == Operation::kReduce;
}

/// Whether its messages are those that a routing of tokens to experts says.
constexpr bool is_routed(Operation operation) {
  return operation >= Operation::kRoute && operation <= Operation::kCombine;
}

/// Whether each message has a count of its own, on which only its two ends must agree.
constexpr bool has_varying_counts(Operation operation) {
  return operation == Operation::kReduceScatterV || operation == Operation::kAllGatherV ||
         operation == Operation::kAllToAllV;
}

}  // namespace xfer::impl
