#pragma once

// The tables that the ranks of a job share, so that their traces can be compared by index.

#include <map>
#include <vector>

#include "profile/job/timeline.h"
#include "profile/model/names.h"

namespace xfer::impl::profile {

enum class Phase : uint8_t {
  kOperator,
  kDataLoader,
  kGarbageCollection,
  kOutside,  ///< Outside all operators.
  kWaiting,  ///< In a collective that another rank has yet to enter.
  kTransfer,
};
inline constexpr size_t kPhases = 6;

struct Activity {
  Phase phase = Phase::kOutside;
  Name name = 0;    ///< The innermost operator, annotation, Python function or collective.
  Name within = 0;  ///< The outermost operator.
  /// Whether the rank gets work done even if a collective is running. A host that runs beside an
  /// idle device does not, and nor does an operator that blocks in a collective.
  bool hides_communication = false;

  auto operator<=>(const Activity&) const = default;
};

/// What calls have in common, apart from their sizes and times.
struct CallKind {
  Name name = 0;
  Name group = 0;
  Name format = 0;
  Name method = 0;
  uint32_t ranks = 0;  ///< The group's size, or 0.
  bool is_pairwise = false;
  bool is_xfer_call = false;        ///< It is from XFER_TRACE, and so knows how long it stalled.
  bool is_xfer_annotation = false;  ///< It is torch's record of a call that XFER_TRACE also has.
  bool has_traffic = false;

  auto operator<=>(const CallKind&) const = default;
};

/// Gives each distinct value an index. The default value has 0.
template <class Value>
class InternTable {
 public:
  InternTable() { intern({}); }

  uint32_t intern(const Value& value) {
    const auto [entry, is_new] = indices_.try_emplace(value, values_.size());
    if (is_new) values_.push_back(value);
    return entry->second;
  }

  const Value& operator[](uint32_t index) const { return values_[index]; }
  size_t size() const { return values_.size(); }

 private:
  std::vector<Value> values_;
  std::map<Value, uint32_t> indices_;
};

struct SymbolTable {
  NameTable names;
  InternTable<Activity> activities;
  InternTable<CallKind> kinds;
};

}  // namespace xfer::impl::profile
