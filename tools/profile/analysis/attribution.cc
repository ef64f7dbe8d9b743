#include "profile/analysis/attribution.h"

#include "profile/job/median.h"

namespace xfer::impl::profile {
namespace {

/// Work is uneven if so many operators have inputs that are so much larger. With fewer, it is those
/// operators that are at fault.
constexpr size_t kLeastLargerOperators = 3;
constexpr double kLeastWorkRatio = 1.1;

struct Excess {
  double extra = 0;
  double usual = 0;

  void operator+=(const Excess& more) { *this = {extra + more.extra, usual + more.usual}; }
};

struct ExcessByName {
  Excess all;
  std::map<Name, Excess> by_name;

  void add(Name name, Excess excess) {
    all += excess;
    by_name[name] += excess;
  }
  std::pair<Name, Excess> largest() const {
    if (by_name.empty()) return {};
    return *std::ranges::max_element(by_name, {},
                                     [](const auto& each) { return each.second.extra; });
  }
};

struct LargerWork {
  double ratio = 0;  ///< 0 if the work is even.
  std::string_view load;
  std::map<Name, double> operators;  ///< With their own ratios.
};

LargerWork find_larger_work(const Usage& slow, const Usage& usual, const NameTable& names) {
  LargerWork larger;
  std::vector<double> ratios;
  for (const auto& [name, size] : slow.work) {
    const auto other = usual.work.find(name);
    if (other == usual.work.end() || size <= kLeastWorkRatio * other->second) continue;
    const double ratio = size / std::max(other->second, 1.0);
    if (names[name] != kTokensLoad && names[name] != kRowsLoad) {
      larger.operators[name] = ratio;
      ratios.push_back(ratio);
    } else if (ratio > larger.ratio) {
      larger.ratio = ratio;
      larger.load = names[name];
    }
  }
  if (larger.ratio == 0 && ratios.size() >= kLeastLargerOperators) larger.ratio = median(ratios);
  return larger;
}

/// The part of an activity's excess that larger work explains. An operator's time may grow as the
/// square of its input, as attention's does.
double explained_by(const LargerWork& larger, const Activity& activity, Excess excess) {
  if (larger.ratio == 0) return 0;
  const auto own = larger.operators.find(activity.within);
  if (own == larger.operators.end())
    return std::clamp(excess.extra, 0.0, excess.usual * (larger.ratio - 1));
  return std::min(excess.extra, excess.usual * (own->second * own->second - 1));
}

class OperatorExcess {
 public:
  void add(const Activity& activity, Excess excess) {
    inner_.add(activity.name, excess);
    outer_.add(activity.within, excess);
    callers_[activity.name].add(activity.within, excess);
  }

  /// One operator is at fault if it has most of the excess, and the others have not slowed alike.
  void explain(const NameTable& names, std::vector<Cause>& causes) const {
    const auto [inner, in_inner] = inner_.largest();
    const auto [outer, in_outer] = outer_.largest();
    const bool is_inner = in_inner.extra >= 0.8 * in_outer.extra;
    const Excess one = is_inner ? in_inner : in_outer;
    Excess rest{inner_.all.extra - one.extra, inner_.all.usual - one.usual};
    if (one.extra > std::max(rest.extra, 0.0) &&
        rest.extra * one.usual <= 0.3 * one.extra * rest.usual) {
      Cause& cause = causes.emplace_back(
          Cause{.kind = CauseKind::kOperator, .cost = one.extra, .usual_time = one.usual});
      cause.name = names[is_inner ? inner : outer];
      const auto [caller, in_caller] = callers_.at(inner).largest();
      if (is_inner && caller != inner && in_caller.extra >= 0.8 * one.extra) {
        cause.within = names[caller];
      }
    } else {
      rest = inner_.all;
    }
    causes.push_back(
        {.kind = CauseKind::kAllOperators, .cost = rest.extra, .usual_time = rest.usual});
  }

 private:
  ExcessByName inner_;
  ExcessByName outer_;
  std::map<Name, ExcessByName> callers_;
};

std::map<ActivityId, Excess> excess_by_activity(const Usage& slow, const Usage& usual) {
  std::map<ActivityId, Excess> all;
  for (const auto& [activity, time] : slow.times) all[activity].extra = time;
  for (const auto& [activity, time] : usual.times) all[activity] += {-time, time};
  return all;
}

}  // namespace

std::vector<Cause> explain_excess(const Usage& slow, const Usage& usual,
                                  const SymbolTable& symbols) {
  const LargerWork larger = find_larger_work(slow, usual, symbols.names);
  Cause uneven{
      .kind = CauseKind::kUnevenWork, .name = std::string(larger.load), .ratio = larger.ratio};
  OperatorExcess operators;
  std::array<ExcessByName, kPhases> phases;
  for (auto [id, excess] : excess_by_activity(slow, usual)) {
    const Activity& activity = symbols.activities[id];
    if (activity.phase == Phase::kWaiting || activity.phase == Phase::kTransfer) continue;
    const double explained = explained_by(larger, activity, excess);
    uneven.cost += explained;
    excess.extra -= explained;
    if (activity.phase == Phase::kOperator) operators.add(activity, excess);
    phases[static_cast<size_t>(activity.phase)].add(activity.name, excess);
  }

  std::vector<Cause> causes{uneven};
  operators.explain(symbols.names, causes);
  for (const auto& [phase, kind] : {std::pair{Phase::kDataLoader, CauseKind::kDataLoader},
                                    {Phase::kGarbageCollection, CauseKind::kGarbageCollection},
                                    {Phase::kOutside, CauseKind::kOutside}}) {
    const ExcessByName& excess = phases[static_cast<size_t>(phase)];
    const auto [name, largest] = excess.largest();
    causes.push_back(
        {.kind = kind,
         .cost = excess.all.extra,
         .name = std::string(symbols.names[3 * largest.extra >= 2 * excess.all.extra ? name : 0]),
         .usual_time = excess.all.usual});
  }
  std::erase_if(causes, [](const Cause& cause) { return cause.cost <= 0; });
  std::ranges::sort(causes, {}, [](const Cause& each) { return std::pair(-each.cost, each.kind); });
  return causes;
}

}  // namespace xfer::impl::profile
