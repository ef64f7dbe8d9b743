#include "store/directory/placement.h"

#include <algorithm>
#include <tuple>

#include "core/dtype.h"

namespace xfer::impl::store {
namespace {

bool has_free_bytes(const SegmentRecord& holder, uint64_t length) {
  return holder.capacity - holder.used >= length;
}

uint64_t oldest_use(const SegmentRecord& holder) {
  return holder.evictable.empty() ? UINT64_MAX : holder.evictable.front()->second.used_at;
}

/// Whether evicting and moving may make room now.
bool could_fit(const SegmentRecord& holder, uint64_t length) {
  return holder.takes_puts && (holder.unfixed.largest() >= length ||
                               (holder.pinned_bytes > 0 && length < holder.no_room_for &&
                                holder.capacity - holder.fixed_bytes >= length));
}

/// Whether they may once the puts in progress have ended.
bool could_fit_later(const SegmentRecord& holder, uint64_t length) {
  const bool has_puts = holder.fixed_bytes > holder.pinned_bytes;
  return has_puts ? holder.takes_puts && holder.capacity - holder.pinned_bytes >= length
                  : could_fit(holder, length);
}

bool may_take(const SegmentRecord& holder, const Placer::Demand& demand) {
  const uint64_t length = footprint(demand.bytes);
  if (!could_fit(holder, length)) return false;
  // A further replica of an unpinned object does not push out objects that were used later.
  const Object* const original = demand.original;
  return original == nullptr || (!original->has_copy_on(holder) &&
                                 (original->is_pinned || has_free_bytes(holder, length) ||
                                  oldest_use(holder) < original->used_at));
}

}  // namespace

void Placer::forget(const SegmentRecord& holder) {
  const auto is_there = [&](const Evictor& evictor) { return &evictor.holder() == &holder; };
  if (std::ranges::any_of(evictors_, is_there)) evictors_.clear();
}

std::vector<Evictor> Placer::choose(const Demand& demand) {
  const uint64_t length = footprint(demand.bytes);
  SegmentRecord* const preferred = demand.preferred;
  if (demand.replicas == 1 && preferred != nullptr && preferred->takes_puts &&
      preferred->free.largest() >= length) {
    return {{catalog_, *preferred, length}};
  }
  // Holders with a free range come first: the preferred one, then the emptiest. Those with enough
  // scattered room follow, and then the others, by their least recently used object.
  const auto rank = [&](const SegmentRecord* holder) {
    const bool is_avoided = holder == demand.avoided;
    if (!has_free_bytes(*holder, length)) return std::tuple(is_avoided, 3, oldest_use(*holder));
    const int order = holder->free.largest() < length ? 2 : static_cast<int>(holder != preferred);
    return std::tuple(is_avoided, order, UINT64_MAX - (holder->capacity - holder->used));
  };
  std::vector<SegmentRecord*> able;
  for (SegmentRecord& holder : catalog_.holders()) {
    if (may_take(holder, demand)) able.push_back(&holder);
  }
  if (able.size() < demand.replicas) return {};
  std::ranges::partial_sort(able, able.begin() + demand.replicas, {}, rank);
  std::vector<Evictor> chosen;
  for (SegmentRecord* const holder : std::span(able).first(demand.replicas)) {
    chosen.emplace_back(catalog_, *holder, length);
  }
  return chosen;
}

Placer::Reservation Placer::reserve(const Demand& demand, size_t& budget) {
  if (demand.bytes > kMaxCount) return {Reservation::kFull};
  const uint64_t length = footprint(demand.bytes);
  const auto is_able = [&](const Evictor& evictor) { return may_take(evictor.holder(), demand); };
  if (std::exchange(length_, length) != length || evictors_.size() != demand.replicas ||
      !std::ranges::all_of(evictors_, is_able)) {
    evictors_ = choose(demand);
  }
  while (!evictors_.empty()) {
    const auto evictor = std::ranges::find_if_not(evictors_, &Evictor::is_done);
    if (evictor == evictors_.end()) return {Reservation::kMade, allocate(demand)};
    if (budget == 0) return {Reservation::kEvicting};
    --budget;
    if (evictor->step()) continue;
    evictor->holder().no_room_for = length;
    evictors_ = choose(demand);
  }
  const auto later = std::ranges::count_if(catalog_.holders(), [&](const SegmentRecord& holder) {
    return could_fit_later(holder, length);
  });
  return {std::cmp_greater_equal(later, demand.replicas) ? Reservation::kBusy : Reservation::kFull};
}

Object Placer::allocate(const Demand& demand) {
  Object object{.version = catalog_.next_generation(),
                .bytes = demand.bytes,
                .replicas = static_cast<uint8_t>(demand.replicas)};
  for (const Evictor& evictor : std::exchange(evictors_, {})) {
    SegmentRecord& holder = evictor.holder();
    const uint64_t offset = holder.free.allocate(length_).value_or(0);
    holder.used += length_;
    holder.fix(offset, {length_});
    object.copies.push_back({&holder, offset, object.version});
  }
  return object;
}

}  // namespace xfer::impl::store
