#pragma once

#include "profile/job/collective_instances.h"
#include "profile/reports/report.h"

namespace xfer::impl::profile {

/// Counts which ranks arrive last at collectives, and how long the others wait.
class Arrivals {
 public:
  struct Lateness {
    double calls = 0;
    double times_last = 0;
    double cost = 0;   ///< What the others waited for it, summed over them.
    double delay = 0;  ///< What they waited for it alone, once for each call.
    double waited = 0;
  };

  explicit Arrivals(size_t ranks) : ranks_(ranks) {}

  void add(const CollectiveInstance& instance, const SymbolTable& symbols);
  const Lateness& of(size_t trace) const { return ranks_[trace]; }
  size_t matched_calls() const { return matched_; }
  size_t calls_aligned_on_ends() const { return aligned_on_ends_; }
  /// Of all ranks' sends and receives.
  double pairwise_wait() const { return pairwise_wait_; }
  Table table(const Job& job) const;

 private:
  std::vector<Lateness> ranks_;
  double pairwise_wait_ = 0;
  size_t matched_ = 0;
  size_t aligned_on_ends_ = 0;
};

}  // namespace xfer::impl::profile
