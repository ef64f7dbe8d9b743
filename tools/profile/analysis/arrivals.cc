#include "profile/analysis/arrivals.h"

#include <numeric>

namespace xfer::impl::profile {

void Arrivals::add(const CollectiveInstance& instance, const SymbolTable& symbols) {
  const Arrival& last = instance.arrivals.back();
  if (symbols.kinds[last.call->kind].is_pairwise) pairwise_wait_ += last.call->wait;
  const std::span others = instance.arrivals.first(instance.arrivals.size() - 1);
  if (others.empty()) return;
  ++matched_;
  if (instance.is_aligned_on_ends) ++aligned_on_ends_;
  Lateness& late = ranks_[last.trace];
  Arrival rest{0, nullptr, others.back().span};
  for (const Arrival& early : others) {
    ++ranks_[early.trace].calls;
    ranks_[early.trace].waited += early.wait_for(last);
    late.cost += early.wait_for(last);
    rest.span.end = std::max(rest.span.end, early.span.end);
  }
  ++late.calls;
  if (last.span.begin > others.back().span.begin) ++late.times_last;
  late.delay += rest.wait_for(last);
}

Table Arrivals::table(const Job& job) const {
  Table table{"ranks", "Ranks"};
  table.columns = {{"rank", "rank", Unit::kCount},
                   {"calls", "calls", Unit::kCount},
                   {"times_last", "times last", Unit::kCount},
                   {"share_last", "share last", Unit::kShare},
                   {"cost_us", "others waited", Unit::kMicroseconds},
                   {"delay_us", "delay", Unit::kMicroseconds},
                   {"waited_us", "itself waited", Unit::kMicroseconds},
                   {"file", "file"}};
  table.charted = "delay_us";
  std::vector<size_t> order(ranks_.size());
  std::iota(order.begin(), order.end(), 0);
  // By delay, and not by cost: a rank that has waited for another in one group is late in the
  // next, but no later than that other.
  std::ranges::sort(order, {}, [&](size_t trace) {
    const Lateness& each = ranks_[trace];
    return std::tuple(-each.delay, -each.cost, -each.calls, trace);
  });
  std::vector<Row> rows;
  rows.reserve(order.size());
  for (const size_t trace : order) {
    const Lateness& each = ranks_[trace];
    rows.push_back({static_cast<double>(job.rank_of(trace)), each.calls, each.times_last,
                    quotient(each.times_last, each.calls), microseconds(each.cost),
                    microseconds(each.delay), microseconds(each.waited),
                    job.ranks[trace].file_name()});
  }
  table.set_rows(std::move(rows));
  return table;
}

}  // namespace xfer::impl::profile
