#include "collectives/engine/plan_cache.h"

#include <algorithm>

namespace xfer::impl {
namespace {

constexpr size_t kMostPlans = 64;
/// A plan may have steps for every rank, so a large job keeps fewer.
constexpr size_t kMostRanksInAllPlans = 8192;

}  // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): any sequence will do.
PlanCache::PlanCache(const Topology& ranks, const Settings& settings, const StagingLayout& layout)
    : ranks_(ranks),
      settings_(settings),
      layout_(layout),
      capacity_(std::clamp<size_t>(kMostRanksInAllPlans / ranks.size(), 2, kMostPlans)) {}

PlanCache::Entry& PlanCache::find_or_make(const Call& call) {
  Entry* entry = &for_varying_counts_;
  if (!has_varying_counts(call.desc.operation)) {
    for (const std::unique_ptr<Entry>& each : entries_) {
      if (each->desc == call.desc) return *each;
    }
    // In a cycle of too many shapes, evicting the oldest plan would miss every time.
    entry = entries_.size() < capacity_ ? entries_.emplace_back(std::make_unique<Entry>()).get()
                                        : entries_[random_() % capacity_].get();
  }
  entry->desc.reset();
  entry->plan.make(call, ranks_, layout_, choose_algorithm(call.desc, ranks_, settings_, layout_));
  if (entry != &for_varying_counts_) entry->desc = call.desc;
  return *entry;
}

}  // namespace xfer::impl
