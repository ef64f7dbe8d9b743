#include "collectives/call.h"

#include <algorithm>
#include <array>

namespace xfer::impl {

std::string_view name_of(Operation operation) {
  constexpr std::array<std::string_view, 14> kNames = {
      "barrier",    "all_reduce",     "quant_all_reduce", "quant_reduce_scatter",
      "reduce",     "reduce_scatter", "reduce_scatterv",  "broadcast",
      "all_gather", "all_gatherv",    "all_to_all",       "all_to_allv",
      "gather",     "scatter"};
  const auto index = static_cast<size_t>(operation);
  return index < kNames.size() ? kNames[index] : "an unknown operation";
}

bool takes_op(Operation operation) {
  return operation >= Operation::kAllReduce && operation <= Operation::kReduceScatterV;
}

uint64_t Partition::end(int ranks) const {
  uint64_t last = each_ * ranks;
  for (const Extent& part : parts_) {
    if (part.count > 0) last = std::max(last, part.first + part.count);
  }
  return last;
}

}  // namespace xfer::impl
