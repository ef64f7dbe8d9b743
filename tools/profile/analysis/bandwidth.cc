#include "profile/analysis/bandwidth.h"

#include <cmath>

#include "profile/analysis/traffic_cells.h"
#include "profile/model/vendor_names.h"

namespace xfer::impl::profile {
namespace {

/// What the busiest link carries for each byte of a call, as NCCL's tests reckon it.
double bus_factor(std::string_view name, double ranks) {
  const double others = ranks > 0 ? (ranks - 1) / ranks : 0;
  if (name.ends_with("all_reduce")) return 2 * others;
  for (const char* parted : {"gather", "scatter", "all_to_all", "dispatch", "combine"}) {
    if (name.find(parted) != std::string_view::npos) return others;
  }
  return 1;
}

}  // namespace

void BandwidthTable::add(const CollectiveInstance& instance, const SymbolTable& symbols) {
  const NameTable& names = symbols.names;
  const Arrival& last = instance.arrivals.back();
  const CallKind& call = symbols.kinds[last.call->kind];
  double bytes = 0;
  double wait = call.is_pairwise ? last.call->wait : 0;
  Traffic traffic;
  for (const Arrival& each : instance.arrivals) {
    bytes = std::max(bytes, each.call->bytes);
    wait += each.wait_for(last);
    traffic += each.call->traffic;
  }
  Kind kind{names[call.name], bytes, names[call.format], names[call.method],
            call.is_pairwise ? 2 : std::max<size_t>(call.ranks, instance.arrivals.size())};
  if (has_varying_size(kind.name) && bytes > 0) kind.bytes = std::exp2(std::ceil(std::log2(bytes)));

  Sums& sums = sums_[kind];
  sums.time += sums.times.emplace_back(instance.transfer_time());
  sums.wait += wait / static_cast<double>(instance.arrivals.size());
  sums.bytes += bytes;
  if (call.has_traffic) sums.traffic = traffic + sums.traffic.value_or(Traffic{});
}

Table BandwidthTable::table() const {
  Table table{"bandwidth", "Bandwidth"};
  table.columns = {{"name", "collective"},
                   {"bytes", "bytes", Unit::kBytes},
                   {"format", "format"},
                   {"algorithm", "algorithm"},
                   {"ranks", "ranks", Unit::kCount},
                   {"calls", "calls", Unit::kCount},
                   {"total_us", "total", Unit::kMicroseconds},
                   {"median_us", "median", Unit::kMicroseconds},
                   {"algbw", "algbw", Unit::kGigabytesPerSecond},
                   {"busbw", "busbw", Unit::kGigabytesPerSecond},
                   {"mean_wait_us", "mean wait", Unit::kMicroseconds}};
  add_traffic_columns(table);
  table.charted = "algbw";
  std::vector<Row> rows;
  std::vector<double> weights;
  for (const auto& [kind, sums] : sums_) {
    std::vector<double> times = sums.times;
    const auto middle = times.begin() + std::ssize(times) / 2;
    std::ranges::nth_element(times, middle);
    const auto calls = static_cast<double>(times.size());
    const auto ranks = static_cast<double>(kind.ranks);
    const double bytes = std::round(sums.bytes / calls);
    const double divisor = bytes > 0 ? *middle : 0;
    rows.push_back({std::string(kind.name), bytes, std::string(kind.format),
                    std::string(kind.method), ranks, calls, microseconds(sums.time),
                    microseconds(*middle), quotient(bytes, divisor),
                    quotient(bytes * bus_factor(kind.name, ranks), ranks > 1 ? divisor : 0),
                    microseconds(sums.wait / calls)});
    add_traffic_cells(sums.traffic, rows.back());
    weights.push_back(sums.time + sums.wait);
  }
  table.set_rows(std::move(rows));
  table.weight = [weights = std::move(weights)](size_t row) { return weights[row]; };
  return table;
}

}  // namespace xfer::impl::profile
