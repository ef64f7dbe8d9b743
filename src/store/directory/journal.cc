#include "store/directory/journal.h"

#include <algorithm>

namespace xfer::impl::store {
namespace {

/// Exceeds the numbers that a directory uses after its last change, for versions and pins. Those
/// numbers are not stored.
constexpr uint64_t kUnrecordedNumbers = uint64_t{1} << 40;

uint64_t name_of(std::string_view key) { return std::hash<std::string_view>()(key); }

constexpr uint64_t kPrefixRemoval = uint64_t{1} << 63;
constexpr uint64_t kLengthMask = (uint64_t{1} << 11) - 1;

uint64_t name_of_prefix(std::string_view prefix) {
  return (name_of(prefix) & ~kLengthMask) | prefix.size();
}

bool is_prefix_removal(const Journal::Entry& change) { return change.call >= kPrefixRemoval; }

/// Whether the change is a removal by prefix that covers a value committed at `committed_at`.
bool removes(const Journal::Entry& change, std::string_view key, uint64_t committed_at) {
  return change.call - kPrefixRemoval > committed_at &&
         name_of_prefix(key.substr(0, change.name & kLengthMask)) == change.name;
}

/// Differs for a build that hashes keys in another way, and so could not find their changes.
uint64_t format() { return name_of("xfer store journal 1"); }

}  // namespace

Journal::Journal(Storage& storage, uint64_t time_of_day, const DirectoryLimits& limits)
    : storage_(storage), limits_(limits), latest_(time_of_day), floor_(time_of_day) {
  const std::vector<Entry> entries = storage.load();
  if (!entries.empty() && entries.front().name == format()) load(entries);
  trim(floor_);
}

void Journal::load(std::span<const Entry> entries) {
  floor_ = entries.front().sequence;
  uint64_t last = entries.front().call;
  is_indexing_ = true;
  for (const Entry& entry : entries.subspan(1)) {
    if (entry.sequence == 0) {
      entry.call != 0 ? list(entry.name, true) : unlist(entry.name);
      continue;
    }
    changes_.push_back(entry);
    index(entry);
    last = std::max(last, entry.sequence);
  }
  latest_ = std::max(latest_, last + kUnrecordedNumbers);
}

void Journal::index(const Entry& change) {
  uint64_t& last = last_changes_[change.name];
  last = std::max(last, is_prefix_removal(change) ? change.call - kPrefixRemoval : change.sequence);
  if (is_prefix_removal(change)) prefix_lengths_.insert(change.name & kLengthMask);
}

uint64_t Journal::append(uint64_t name, uint64_t call) {
  const Entry& entry = changes_.emplace_back(Entry{name, next(), call});
  unsynced_.push_back(entry);
  if (is_indexing_) index(entry);
  return entry.sequence;
}

uint64_t Journal::record(std::string_view key, uint64_t call) { return append(name_of(key), call); }

void Journal::record_prefix_removal(std::string_view prefix, uint64_t started_at) {
  append(name_of_prefix(prefix), kPrefixRemoval | started_at);
}

std::vector<Journal::Outcome> Journal::outcomes_of(std::span<const Attempt> attempts) const {
  std::vector<Outcome> outcomes(attempts.size(), Outcome::kNotCommitted);
  std::unordered_multimap<uint64_t, size_t> by_name;
  uint64_t oldest = UINT64_MAX;
  for (size_t at = 0; at < attempts.size(); ++at) {
    if (attempts[at].call == 0) continue;
    if (attempts[at].call < floor_) outcomes[at] = Outcome::kForgotten;
    by_name.emplace(name_of(attempts[at].key), at);
    oldest = std::min(oldest, attempts[at].call);
  }
  std::map<size_t, uint64_t> committed_at;
  for (auto change = std::ranges::upper_bound(changes_, oldest, {}, &Entry::sequence);
       change != changes_.end(); ++change) {
    if (is_prefix_removal(*change)) {
      for (const auto& [at, sequence] : committed_at) {
        if (removes(*change, attempts[at].key, sequence)) outcomes[at] = Outcome::kSuperseded;
      }
      continue;
    }
    for (auto [next, end] = by_name.equal_range(change->name); next != end; ++next) {
      Outcome& outcome = outcomes[next->second];
      if (change->call == attempts[next->second].call) {
        outcome = Outcome::kLatest;
        committed_at[next->second] = change->sequence;
      } else if (outcome == Outcome::kLatest) {
        outcome = Outcome::kSuperseded;
      }
    }
  }
  return outcomes;
}

bool Journal::has_changed(std::string_view key, uint64_t since) const {
  const auto is_later = [&](uint64_t name) {
    const auto found = last_changes_.find(name);
    return found != last_changes_.end() && found->second > since;
  };
  return is_later(name_of(key)) || std::ranges::any_of(prefix_lengths_, [&](size_t length) {
           return is_later(name_of_prefix(key.substr(0, length)));
         });
}

void Journal::stop_indexing() {
  if (!std::exchange(is_indexing_, false)) return;
  last_changes_ = decltype(last_changes_)();
  prefix_lengths_.clear();
}

void Journal::list(uint64_t storage_node, bool outlives_process) {
  if (!storage_nodes_.emplace(storage_node, outlives_process).second || !outlives_process) return;
  unsynced_.push_back({storage_node, 0, 1});
  if (++lasting_storage_nodes_ == 1) must_rewrite_ = true;
}

void Journal::unlist(uint64_t storage_node) {
  const auto node = storage_nodes_.extract(storage_node);
  if (!node || !node.mapped()) return;
  unsynced_.push_back({storage_node, 0, 0});
  // Without a rewrite, nodes that come and go with no change between would grow the file forever.
  if (++unlistings_ >= limits_.least_changes && !drafted_) drafted_ = 0;
  if (--lasting_storage_nodes_ == 0) must_rewrite_ = true;
}

uint64_t Journal::floor_for(uint64_t wanted) const {
  const auto floor_keeping = [this](size_t count) {
    return changes_.size() > count ? changes_[changes_.size() - count - 1].sequence : floor_;
  };
  return std::clamp(wanted, floor_keeping(limits_.most_changes),
                    floor_keeping(limits_.least_changes));
}

void Journal::trim(uint64_t floor) {
  changes_.erase(changes_.begin(), std::ranges::upper_bound(changes_, floor, {}, &Entry::sequence));
  // The journal grows by a share of its length before the next trim, which amortizes rewriting.
  trim_at_ = changes_.size() + std::max(changes_.size() / 2, 4 * limits_.least_changes);
  if (std::exchange(floor_, floor) != floor) drafted_ = 0;
}

bool Journal::rewrite(size_t count) {
  const size_t first = std::exchange(drafted_, std::nullopt).value_or(0);
  std::vector<Entry> entries;
  if (first == 0) storage_.discard_draft();
  if (lasting_storage_nodes_ > 0) {
    if (first == 0) entries.push_back({format(), floor_, latest_});
    const size_t end = first + std::min(count, changes_.size() - first);
    entries.insert(entries.end(), changes_.begin() + static_cast<ptrdiff_t>(first),
                   changes_.begin() + static_cast<ptrdiff_t>(end));
    if (end < changes_.size()) {
      storage_.extend_draft(entries);
      drafted_ = end;
      return false;
    }
    for (const auto& [storage_node, is_lasting] : storage_nodes_) {
      if (is_lasting) entries.push_back({storage_node, 0, 1});
    }
  }
  storage_.replace(entries);
  unlistings_ = 0;
  return true;
}

void Journal::sync() {
  const bool is_urgent = std::exchange(must_rewrite_, false);
  if (is_urgent) drafted_ = 0;
  // Until a rewrite is complete, the storage merely has more changes than it needs.
  const bool is_replaced = drafted_ && rewrite(is_urgent ? SIZE_MAX : 8 * limits_.step);
  if (!is_replaced && !unsynced_.empty() && lasting_storage_nodes_ > 0) storage_.append(unsynced_);
  unsynced_.clear();
}

}  // namespace xfer::impl::store
