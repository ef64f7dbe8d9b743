#include "result.h"

#include <algorithm>
#include <cmath>

namespace xfer::bench {

std::optional<RatioSummary> summarize_ratios(const Series& series, bool in_place) {
  double log_sum = 0;
  double lowest = INFINITY;
  for (const Row& row : series.rows) {
    const std::optional<Measurement> measured = in_place ? row.in_place : row.out_of_place;
    if (!measured || !measured->ratio) return std::nullopt;
    log_sum += std::log(*measured->ratio);
    lowest = std::min(lowest, *measured->ratio);
  }
  return RatioSummary{std::exp(log_sum / static_cast<double>(series.rows.size())), lowest};
}

uint64_t Report::wrong() const {
  uint64_t total = 0;
  for (const PairResult& pair : pairs) total += pair.wrong;
  for (const Series& each : series) {
    for (const Row& row : each.rows) total += row.wrong();
  }
  return total;
}

}  // namespace xfer::bench
