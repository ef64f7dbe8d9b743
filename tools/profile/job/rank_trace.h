#pragma once

// What the analysis of a job keeps of one trace. It is compact, since all ranks' are in memory.

#include <mutex>

#include "profile/job/symbol_table.h"
#include "profile/model/profile.h"

namespace xfer::impl::profile {

struct Call {
  Span span;
  double bytes = 0;
  Traffic traffic;
  uint32_t number =
      0;            ///< Its sequence number in the group, or 0. For a send or a receive, its peer.
  float stall = 0;  ///< The time in which it made no progress, if it is from XFER_TRACE.
  float wait = 0;   ///< The first part of it, in which it waited for a peer.
  uint32_t kind : 30 = 0;
  uint32_t blocks_main_thread : 1 = 0;
  /// All ranks of the job were blocked in it, and so left it at the same place in the program.
  uint32_t is_sync_point : 1 = 0;
};

/// The size of an operator's first input, or a rank's load in a call of experts.
struct WorkSize {
  Nanos time;
  Name name;
  float elements;
};

/// The names of the loads of experts, among those of operators.
inline constexpr std::string_view kTokensLoad = "tokens";
inline constexpr std::string_view kRowsLoad = "experts' rows";

/// A step begins when the one before it ends.
struct Steps {
  Nanos begin = 0;
  std::vector<Nanos> ends;
  int64_t first_number = 1;
  /// For each step, how long before its start the host began it. Empty without a device.
  std::vector<Nanos> host_leads;

  Span operator[](size_t index) const {
    return {index == 0 ? begin : ends[index - 1], ends[index]};
  }
  Span whole() const { return {begin, ends.empty() ? begin : ends.back()}; }
};

struct TraceSource {
  std::string path;
  Profiler profiler = Profiler::kPyTorch;
  bool has_device = false;
  std::vector<std::string> warnings;
  bool is_cut_short = false;
  /// Added to an event's `ts`, it gives the time on the job's clock.
  Nanos time_offset = 0;
};

/// Its times are times of day.
struct RankTrace {
  /// Its file. A second is the rank's XFER_TRACE, from which the calls then come.
  std::vector<TraceSource> sources;
  std::optional<int> rank;
  int ranks = 0;
  std::string host;
  bool has_subgroups = false;
  bool has_shared_clock = false;  ///< xfer has aligned it with the other ranks.
  bool has_operators = false;
  bool has_posted_calls = false;
  /// Its calls are xfer's on a device, of which torch's profiler sees only how they were queued.
  bool shows_only_launches = false;
  Nanos clock_shift = 0;
  size_t failed_calls = 0;
  Span extent = Span::none();
  std::map<Name, int> groups;

  Timeline timeline;
  std::vector<Call> calls;  ///< In the order of their starts.
  std::vector<WorkSize> work;
  std::vector<LinkSample> link_samples;
  std::vector<std::pair<Nanos, ExpertLoad>> dispatches;
  Steps steps;

  // What add_communication() keeps of the calls within the steps.
  std::vector<Nanos> sync_points;
  std::optional<Traffic> traffic;
  double stall = 0;

  const TraceSource& source() const { return sources.front(); }
  std::string file_name() const;
  bool is_on_host_of(const RankTrace& other) const { return !host.empty() && host == other.host; }
  /// Moves all its times.
  void shift(Nanos by);
};

/// Threads may share `symbols`, which it changes only while it holds `mutex`.
RankTrace condense(Profile profile, SymbolTable& symbols, std::mutex& mutex);

}  // namespace xfer::impl::profile
