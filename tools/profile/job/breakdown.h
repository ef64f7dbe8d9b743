#pragma once

// Splits each rank's time by what the rank was doing.

#include <array>

#include "profile/job/job.h"

namespace xfer::impl::profile {

/// Moves the calls into the ranks' timelines, as waiting and transfer wherever no work hides them,
/// and frees them. Call synchronize() first, and this before the functions below.
void add_communication(Job& job, SymbolTable& symbols);

struct PhaseTimes {
  std::array<double, kPhases> times{};

  double operator[](Phase phase) const { return times[static_cast<size_t>(phase)]; }
  double total() const;
  double blocked() const { return (*this)[Phase::kWaiting] + (*this)[Phase::kTransfer]; }
  double busy() const { return total() - blocked(); }
  PhaseTimes operator/(double divisor) const;
};

PhaseTimes phases_of(const RankTrace& trace, Span span, const SymbolTable& symbols);

/// Of each rank, in the span that `span_of` picks from its steps.
std::vector<PhaseTimes> phases_by_rank(const Job& job, const SymbolTable& symbols,
                                       const std::function<Span(const Steps&)>& span_of);

PhaseTimes mean_of(const std::vector<PhaseTimes>& ranks);

/// A rank's time by activity, and the sizes of its work by operator.
struct Usage {
  std::map<ActivityId, double> times;
  std::map<Name, double> work;
};

/// Each amount is multiplied by `scale`.
Usage usage_of(const RankTrace& trace, Span span, double scale = 1);

}  // namespace xfer::impl::profile
