#pragma once

#include <functional>
#include <span>

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// One rank's part in a collective instance.
struct Arrival {
  size_t trace;  ///< The index of the rank's trace in the job.
  Call* call;
  Span span;  ///< On a clock that the ranks share.

  /// How long it was in the call without `last`.
  double wait_for(const Arrival& last) const {
    return Span{span.begin, std::min(span.end, last.span.begin)}.length();
  }
};

/// One collective call, matched across the ranks whose traces have it. `arrivals` is sorted by
/// start time.
struct CollectiveInstance {
  std::span<const Arrival> arrivals;
  /// Whether the clocks could not be trusted, so that all ranks were taken to finish together.
  bool is_aligned_on_ends;

  /// From the last rank's arrival until all have finished.
  double transfer_time() const {
    Span together = arrivals.back().span;
    for (const Arrival& each : arrivals) together.end = std::max(together.end, each.span.end);
    return together.length();
  }
};

using InstanceVisitor = std::function<void(const CollectiveInstance&)>;

/// A send or a receive is an instance with one arrival.
void for_each_collective_instance(Job& job, const SymbolTable& symbols,
                                  const InstanceVisitor& visit);

}  // namespace xfer::impl::profile
