#pragma once

#include "profile/analysis/cause.h"
#include "profile/job/collective_instances.h"

namespace xfer::impl::profile {

/// Only XFER_TRACE shows links. But a group that always takes longer than others for the same
/// call, once all its ranks have arrived, has a slow one.
class GroupSpeeds {
 public:
  void add(const CollectiveInstance& instance, const SymbolTable& symbols);
  std::optional<Cause> find_slow_group(const Job& job, const SymbolTable& symbols) const;

 private:
  using Members = std::vector<size_t>;
  /// A collective's name, format, bytes and ranks.
  using Kind = std::tuple<Name, Name, double, size_t>;

  std::map<Name, Members> members_;
  std::map<Kind, std::map<Name, std::vector<double>>> times_;  ///< By group.
};

}  // namespace xfer::impl::profile
