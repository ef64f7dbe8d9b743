#pragma once

#include <string>
#include <vector>

#include "profile/job/job.h"

namespace xfer::impl::profile {

enum class CauseKind : uint8_t {
  kDataLoader,
  kOperator,
  kAllOperators,
  kGarbageCollection,
  kOutside,
  kUnevenWork,
  kLink,
  kTransfer,
};

/// Why something took longer.
struct Cause {
  CauseKind kind;
  double cost = 0;
  /// The operator, the function outside operators, the largest of uneven work, or the link.
  std::string name;
  std::string within;  ///< The operator that calls `name`, if only one does.
  /// How many times larger the work is, or how many times slower the link, or else 0.
  double ratio = 0;
  /// What the same activity takes on a usual rank.
  double usual_time = 0;
  std::vector<size_t> traces;  ///< The ranks that have it, if they are the same in every step.

  bool is_like(const Cause& other) const { return kind == other.kind && name == other.name; }
};

/// A cause that costs less of the run is not reported.
inline constexpr double kLeastShareOfRun = 0.05;

/// Anything may be held up once, so a cost that lies mostly in its `largest` part must be higher.
bool is_worth_reporting(double cost, double largest, double run);

/// Its value in the JSON report, such as "data_loader".
std::string_view key_of(CauseKind kind);

/// A phrase such as "the data loader", or "aten::addmm, in aten::linear".
std::string describe(const Cause& cause, const Job& job);

/// In ascending order.
std::vector<int> ranks_of(const std::vector<size_t>& traces, const Job& job);

/// "rank 1", "ranks 8 and 9 (on node2)" or "all ranks".
std::string name_ranks(const std::vector<size_t>& traces, const Job& job);

/// For the start of a sentence.
std::string capitalized(std::string phrase);

/// Joins the ranks that have the same cause at a similar cost, of which it keeps the largest. The
/// costliest cause comes first, and so does each cause's costliest rank.
std::vector<Cause> join_alike(std::vector<Cause> causes);

}  // namespace xfer::impl::profile
