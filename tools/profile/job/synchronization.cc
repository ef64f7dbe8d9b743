#include "profile/job/synchronization.h"

#include <queue>

#include "profile/job/collective_instances.h"
#include "profile/job/median.h"
#include "profile/job/steps.h"

namespace xfer::impl::profile {
namespace {

/// Estimates how far apart the ranks' clocks are, from the ends of their calls.
class ClockOffsets {
 public:
  void add(const CollectiveInstance& instance, const Job& job) {
    constexpr size_t kEnoughSamples = 101;
    const Arrival& first = *std::ranges::min_element(instance.arrivals, {}, &Arrival::trace);
    const RankTrace& reference = job.ranks[first.trace];
    for (const Arrival& each : instance.arrivals) {
      std::vector<Nanos>& samples = samples_[{first.trace, each.trace}];
      if (samples.size() == kEnoughSamples) continue;
      const bool is_aligned =
          !instance.is_aligned_on_ends || reference.is_on_host_of(job.ranks[each.trace]);
      samples.push_back(is_aligned ? 0 : first.call->span.end - each.call->span.end);
    }
  }

  /// Ranks that have no group in common are aligned through others.
  void apply(Job& job) const {
    std::vector<std::vector<std::pair<size_t, Nanos>>> neighbours(job.ranks.size());
    for (const auto& [pair, samples] : samples_) {
      const Nanos offset = median(samples);
      neighbours[pair.first].emplace_back(pair.second, offset);
      neighbours[pair.second].emplace_back(pair.first, -offset);
    }
    std::vector<bool> is_aligned(job.ranks.size());
    std::queue<std::pair<size_t, Nanos>> reached;
    for (size_t root = 0; root < job.ranks.size(); ++root) {
      for (reached.emplace(root, 0); !reached.empty(); reached.pop()) {
        const auto [trace, shift] = reached.front();
        if (is_aligned[trace]) continue;
        is_aligned[trace] = true;
        if (shift != 0) {
          job.ranks[trace].shift(shift);
          job.ranks[trace].has_shared_clock = false;
        }
        for (const auto& [other, offset] : neighbours[trace]) {
          reached.emplace(other, std::clamp(shift + offset, -kLatest, kLatest));
        }
      }
    }
  }

 private:
  /// What must be added to the second rank's times.
  std::map<std::pair<size_t, size_t>, std::vector<Nanos>> samples_;
};

/// Whether the rank did next to nothing else during the call.
bool is_blocked_in(const Call& call, const RankTrace& trace, const SymbolTable& symbols) {
  const size_t index = &call - trace.calls.data();
  if (index + 1 < trace.calls.size() && trace.calls[index + 1].span.begin < call.span.end) {
    return false;
  }
  double working = 0;
  trace.timeline.for_each(call.span, [&](Span span, ActivityId activity) {
    if (symbols.activities[activity].hides_communication) working += span.length();
  });
  return working <= 0.05 * call.span.length();
}

void note_waits(const CollectiveInstance& instance, const Job& job, const SymbolTable& symbols) {
  const Arrival& last = instance.arrivals.back();
  const bool is_sync_point = instance.arrivals.size() == job.ranks.size() &&
                             std::ranges::all_of(instance.arrivals, [&](const Arrival& each) {
                               return each.span.end >= last.span.begin &&
                                      is_blocked_in(*each.call, job.ranks[each.trace], symbols);
                             });
  for (const Arrival& each : instance.arrivals) {
    each.call->wait = static_cast<float>(each.wait_for(last));
    each.call->is_sync_point = is_sync_point;
  }
}

/// Other profilers do not tell how long a send or a receive waited. The quickest of its size, on
/// either side and any rank, shows what the transfer alone takes.
void estimate_pairwise_waits(Job& job, const SymbolTable& symbols) {
  std::map<double, std::vector<Call*>> alike;
  for (RankTrace& trace : job.ranks) {
    for (Call& call : trace.calls) {
      const CallKind& kind = symbols.kinds[call.kind];
      if (kind.is_pairwise && !kind.is_xfer_call) alike[call.bytes].push_back(&call);
    }
  }
  const auto length_of = [](const Call* call) { return call->span.length(); };
  for (const auto& [key, calls] : alike) {
    const double quickest = length_of(std::ranges::min(calls, {}, length_of));
    for (Call* call : calls) call->wait = static_cast<float>(length_of(call) - quickest);
  }
}

void warn_of_uneven_counts(Job& job, const SymbolTable& symbols) {
  std::map<std::pair<Name, Name>, size_t> first_counts;
  for (const RankTrace& trace : job.ranks) {
    std::map<std::pair<Name, Name>, size_t> counts;
    for (const Call& call : trace.calls) {
      const CallKind& kind = symbols.kinds[call.kind];
      if (call.number == 0 && !kind.is_pairwise) ++counts[{kind.group, kind.name}];
    }
    for (const auto& [series, count] : counts) {
      const size_t first = first_counts.try_emplace(series, count).first->second;
      if (count == first) continue;
      job.warnings.push_back(
          fmt::format("one rank has {} calls of {} and another {}; they have no sequence numbers "
                      "and are matched "
                      "in their order, so the waiting may be wrong",
                      first, symbols.names[series.second], count));
      return;
    }
  }
}

}  // namespace

void synchronize(Job& job, const SymbolTable& symbols) {
  keep_common_steps(job);
  warn_of_uneven_counts(job, symbols);
  estimate_pairwise_waits(job, symbols);
  ClockOffsets offsets;
  for_each_collective_instance(job, symbols, [&](const CollectiveInstance& instance) {
    if (instance.arrivals.size() < 2) return;
    note_waits(instance, job, symbols);
    offsets.add(instance, job);
  });
  offsets.apply(job);
  if (job.step_source == StepSource::kNone) infer_steps(job, symbols);
}

}  // namespace xfer::impl::profile
