#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "command/options.h"

namespace xfer::bench {

/// The out-of-place or in-place result of a row. Times are seconds per call, combined as -a says.
struct Measurement {
  double time = 0;                  ///< The median of the rounds.
  std::optional<uint64_t> wrong;    ///< Wrong elements, over all ranks and checks.
  std::optional<double> peer_time;  ///< The median of the peer's rounds.
  std::optional<double> ratio;      ///< The median over rounds of peer time / xfer's time.
  /// For a compressed call, the lowest SNR of any rank in dB, on normal and on heavy-tailed data.
  std::optional<std::array<double, 2>> snr;
};

/// The results for one size.
struct Row {
  uint64_t bytes = 0;
  uint64_t count = 0;
  double bus_factor = 0;
  Measurement out_of_place;
  std::optional<Measurement> in_place;
  // The payload that all ranks send in one call: in total, and other than through shared memory.
  uint64_t sent_bytes = 0;
  uint64_t network_bytes = 0;
  /// For dispatch and combine: the rows of the busiest rank's experts, over the ranks' mean.
  std::optional<double> load;

  /// In GB/s.
  double algorithm_bandwidth(const Measurement& measured) const {
    return static_cast<double>(bytes) / measured.time / 1e9;
  }
  double bus_bandwidth(const Measurement& measured) const {
    return algorithm_bandwidth(measured) * bus_factor;
  }
  uint64_t wrong() const {
    return out_of_place.wrong.value_or(0) + (in_place ? in_place->wrong.value_or(0) : 0);
  }
};

/// All sizes of one schema and variant.
struct Series {
  Schema schema;
  Variant variant;
  std::vector<Row> rows;
};

struct RatioSummary {
  double geometric_mean = 0;
  double lowest = 0;
};

double median(std::vector<double> values);

/// Returns nothing if no peer was timed for this value of `in_place`.
std::optional<RatioSummary> summarize_ratios(const Series& series, bool in_place);

/// Describes a run's ranks, hardware and baseline.
struct RunInfo {
  std::vector<std::string> ranks;  ///< One line for each rank.
  std::string device;
  std::string simd;
  std::string peer;  ///< Empty if there is none.
  int64_t cycle = 1;
};

/// The result for two ranks that send to each other at once, while the other ranks wait.
struct PairResult {
  std::array<int, 2> ranks{};
  std::array<std::string, 2> hosts;
  std::string transport;
  double latency = 0;    ///< In seconds, at the first size.
  double bandwidth = 0;  ///< In GB/s each way, at the last size.
  uint64_t wrong = 0;
};

/// The result of put, get or a store workload. Times are medians in seconds.
struct TransferResult {
  std::string_view schema;
  std::string load;  ///< Such as "put" or "blocks get".
  std::string path;
  uint64_t bytes = 0;
  uint64_t pieces = 0;
  double time = 0;
  double memcpy_time = 0;
  double ratio = 0;                 ///< The median over rounds of memcpy's time / xfer's time.
  std::optional<double> post_time;  ///< The time until a non-blocking call returns.
  std::optional<uint64_t> wrong;    ///< Wrong bytes, over all ranks.
};

/// Seconds per look-up in a store that holds `keys` keys.
struct LookUpResult {
  uint64_t keys = 0;
  double alone = 0;
  double in_batch = 0;
  uint64_t wrong = 0;
};

/// All results of one case.
struct CaseResults {
  Options options;
  RunInfo run_info;
  std::vector<Series> series;
  std::vector<PairResult> pairs;
  std::vector<TransferResult> transfers;
  std::vector<LookUpResult> look_ups;

  uint64_t wrong() const;
};

}  // namespace xfer::bench
