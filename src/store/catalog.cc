#include "store/catalog.h"

#include <algorithm>
#include <tuple>

#include "core/dtype.h"
#include "core/error.h"

namespace xfer::impl::store {
namespace {

using Holder = Catalog::Holder;

/// Whether evicting all that can be would make room.
bool could_fit(const Holder& holder, uint64_t length, bool minds_puts) {
  if (!holder.takes_puts || holder.capacity - holder.pinned_bytes < length) return false;
  if (holder.free.largest() >= length) return true;
  uint64_t start = 0;
  for (const auto& [offset, range] : holder.fixed) {
    if (range.is_passing && !minds_puts) continue;
    if (offset - start >= length) return true;
    start = offset + range.length;
  }
  return holder.capacity - start >= length;
}

/// The start of a range with nothing fixed in it, around the oldest object that lies in one.
uint64_t find_window(const Holder& holder, uint64_t length) {
  for (const Catalog::Entry* const entry : holder.evictable) {
    const uint64_t offset =
        std::ranges::find(entry->second.copies, &holder, &Catalog::Copy::holder)->offset;
    const auto after = holder.fixed.upper_bound(offset);
    const uint64_t end = after == holder.fixed.end() ? holder.capacity : after->first;
    const uint64_t start = after == holder.fixed.begin()
                               ? 0
                               : std::prev(after)->first + std::prev(after)->second.length;
    if (end - start >= length) return std::min(offset, end - length);
  }
  fail(XFER_INTERNAL_ERROR, "a segment has no room where it was to have some");
}

}  // namespace

void Catalog::remove_holder(Holder& holder) {
  holder.evictable.splice(holder.evictable.end(), holder.pinned);
  for (Entry* const entry : holder.evictable) {
    std::vector<Copy>& copies = entry->second.copies;
    std::erase_if(copies, [&](const Copy& copy) { return copy.holder == &holder; });
    if (!copies.empty()) continue;
    objects_.erase(objects_.find(entry->first));
    ++losses_;
  }
  holders_.remove_if([&](const Holder& each) { return &each == &holder; });
}

void Catalog::prefetch(const google::protobuf::RepeatedPtrField<std::string>& keys) const {
  // Each pass follows one link for all keys, and its loads do not depend on one another.
  std::vector<size_t> buckets;
  for (const std::string& key : keys) buckets.push_back(objects_.bucket(key));
  std::vector<const Entry*> entries;
  for (const size_t bucket : buckets) {
    if (const auto first = objects_.begin(bucket); first != objects_.end(bucket))
      entries.push_back(&*first);
  }
  for (const Entry* const entry : entries) {
    __builtin_prefetch(entry->first.data());
    __builtin_prefetch(entry->second.copies.data());
    __builtin_prefetch(entry + 1);  // Where a node keeps its hash.
  }
}

const Catalog::Object* Catalog::find(const std::string& key) const {
  const auto found = objects_.find(key);
  return found == objects_.end() ? nullptr : &found->second;
}

const Catalog::Object* Catalog::use(const std::string& key) {
  const auto found = objects_.find(key);
  if (found == objects_.end()) return nullptr;
  Object& object = found->second;
  object.used_at = ++uses_;
  if (object.is_pinned) return &object;
  for (const Copy& copy : object.copies) {
    std::list<Entry*>& order = copy.holder->evictable;
    order.splice(order.end(), order, copy.use);
  }
  return &object;
}

std::vector<Holder*> Catalog::choose(uint64_t length, uint32_t replicas, Holder* preferred) {
  // Those that have room: the preferred one, and then the emptiest. Then those with the oldest
  // object.
  const auto rank = [&](const Holder* holder) {
    if (holder->free.largest() < length)
      return std::tuple(2, holder->evictable.front()->second.used_at);
    return std::tuple(holder == preferred ? 0 : 1, UINT64_MAX - (holder->capacity - holder->used));
  };
  std::vector<Holder*> able;
  if (replicas == 1 && preferred != nullptr && preferred->takes_puts &&
      preferred->free.largest() >= length) {
    return {preferred};
  }
  for (Holder& holder : holders_) {
    if (could_fit(holder, length, true)) able.push_back(&holder);
  }
  if (able.size() < replicas) return {};
  std::ranges::partial_sort(able, able.begin() + replicas, {}, rank);
  able.resize(replicas);
  return able;
}

std::optional<Catalog::Object> Catalog::reserve(uint64_t bytes, uint32_t replicas,
                                                Holder* preferred) {
  if (bytes > kMaxCount) return std::nullopt;
  const uint64_t length = footprint(bytes);
  Object object{.version = ++last_version_, .bytes = bytes};
  for (Holder* const holder : choose(length, replicas, preferred)) {
    const uint64_t offset = make_room(*holder, length);
    holder->used += length;
    holder->fixed[offset] = {length, true};
    object.copies.push_back({holder, offset, {}});
  }
  return object.copies.empty() ? std::nullopt : std::optional(std::move(object));
}

uint64_t Catalog::make_room(Holder& holder, uint64_t length) {
  for (; holder.capacity - holder.used < length; ++evictions_) erase(*holder.evictable.front());
  // Going on by age until a gap happens to be long enough would evict nearly everything.
  if (holder.free.largest() < length) {
    const uint64_t start = find_window(holder, length);
    for (; holder.free.largest() < length; ++evictions_) {
      erase(*std::prev(holder.loose.lower_bound(start + length))->second);
    }
  }
  return holder.free.allocate(length).value_or(0);
}

bool Catalog::will_fit(uint64_t bytes, uint32_t replicas) const {
  const auto is_able = [&](const Holder& holder) {
    return could_fit(holder, footprint(bytes), false);
  };
  return bytes <= kMaxCount && std::ranges::count_if(holders_, is_able) >= replicas;
}

void Catalog::release(const Copy& copy, uint64_t bytes) {
  copy.holder->fixed.erase(copy.offset);
  copy.holder->free.free(copy.offset, footprint(bytes));
  copy.holder->used -= footprint(bytes);
}

void Catalog::list(Entry& entry, Copy& copy) {
  Holder& holder = *copy.holder;
  std::list<Entry*>& into = entry.second.is_pinned ? holder.pinned : holder.evictable;
  copy.use = into.insert(into.end(), &entry);
  if (entry.second.is_pinned) {
    holder.fixed[copy.offset] = {footprint(entry.second.bytes), false};
    holder.pinned_bytes += footprint(entry.second.bytes);
  } else {
    holder.fixed.erase(copy.offset);
    holder.loose[copy.offset] = &entry;
  }
}

void Catalog::unlist(const Object& object, const Copy& copy) {
  Holder& holder = *copy.holder;
  (object.is_pinned ? holder.pinned : holder.evictable).erase(copy.use);
  if (object.is_pinned) holder.pinned_bytes -= footprint(object.bytes);
  holder.loose.erase(copy.offset);
}

void Catalog::order_hold(const Entry& entry, const Copy& copy) {
  proto::Record& record = *copy.holder->orders.add_orders()->mutable_hold();
  record.set_key(entry.first);
  record.set_version(entry.second.version);
  record.set_offset(copy.offset);
  record.set_bytes(entry.second.bytes);
  record.set_pinned(entry.second.is_pinned);
  ++copy.holder->orders_given;
}

void Catalog::order_drop(Holder& holder, const std::string& key, uint64_t offset) {
  holder.orders.add_orders()->set_drop(offset);
  holder.dropping[key] = holder.last_drop = ++holder.orders_given;
}

void Catalog::commit(const std::string& key, Object object) {
  remove(key);
  object.used_at = ++uses_;
  Entry& entry = *objects_.emplace(key, std::move(object)).first;
  for (Copy& copy : entry.second.copies) {
    list(entry, copy);
    order_hold(entry, copy);
  }
}

void Catalog::erase(Entry& entry) {
  for (const Copy& copy : entry.second.copies) {
    unlist(entry.second, copy);
    release(copy, entry.second.bytes);
    order_drop(*copy.holder, entry.first, copy.offset);
  }
  objects_.erase(objects_.find(entry.first));
}

bool Catalog::remove(const std::string& key) {
  const auto found = objects_.find(key);
  if (found == objects_.end()) return false;
  erase(*found);
  return true;
}

bool Catalog::set_pinned(const std::string& key, bool is_pinned) {
  const auto found = objects_.find(key);
  if (found == objects_.end()) return false;
  Object& object = found->second;
  for (const Copy& copy : object.copies) unlist(object, copy);
  object.is_pinned = is_pinned;
  object.used_at = ++uses_;
  for (Copy& copy : object.copies) {
    list(*found, copy);
    order_hold(*found, copy);
  }
  return true;
}

void Catalog::adopt(Holder& holder, const proto::Record& record) {
  last_version_ = std::max(last_version_, record.version());
  const Object* const known = find(record.key());
  const bool is_wanted =
      known == nullptr || known->version < record.version() ||
      (known->version == record.version() && known->bytes == record.bytes() &&
       std::ranges::find(known->copies, &holder, &Copy::holder) == known->copies.end());
  if (!is_wanted || record.bytes() > holder.capacity || record.offset() % kLead != 0 ||
      !holder.free.claim(record.offset(), footprint(record.bytes()))) {
    order_drop(holder, record.key(), record.offset());
    return;
  }
  if (known != nullptr && known->version < record.version()) remove(record.key());
  Entry& entry =
      *objects_
           .try_emplace(record.key(),
                        Object{record.version(), record.bytes(), record.pinned(), ++uses_, {}})
           .first;
  holder.used += footprint(record.bytes());
  list(entry, entry.second.copies.emplace_back(Copy{&holder, record.offset(), {}}));
}

void Catalog::report(proto::Stats& stats) const {
  stats.set_objects(objects_.size());
  stats.set_evictions(evictions_);
  stats.set_losses(losses_);
  for (const Holder& holder : holders_) {
    stats.set_capacity_bytes(stats.capacity_bytes() + holder.capacity);
    stats.set_used_bytes(stats.used_bytes() + holder.used);
    stats.set_pinned_bytes(stats.pinned_bytes() + holder.pinned_bytes);
  }
}

}  // namespace xfer::impl::store
