#include "store/directory/segment_record.h"

#include <algorithm>

namespace xfer::impl::store {

Replica* Object::copy_on(const SegmentRecord& holder) {
  const auto found = std::ranges::find(copies, &holder, &Replica::holder);
  return found == copies.end() ? nullptr : &*found;
}

bool Object::has_copy_on(const SegmentRecord& holder) const {
  return std::ranges::count(copies, &holder, &Replica::holder) > 0;
}

void ReplicationQueue::add(const Object& object, const Replica& copy) {
  position_ = std::min(position_, *entries_.insert(key_of(object, copy)).first);
}

std::optional<uint64_t> ReplicationQueue::next() const {
  const auto found = entries_.lower_bound(position_);
  return found == entries_.end() ? std::nullopt : std::optional(*found & ~kUnpinned);
}

void SegmentRecord::fix(uint64_t offset, FixedRange range) {
  fixed[offset] = range;
  unfixed.claim(offset, range.length);
  fixed_bytes += range.length;
}

void SegmentRecord::unfix(uint64_t offset) {
  const auto node = fixed.extract(offset);
  if (!node) return;
  unfixed.free(offset, node.mapped().length);
  fixed_bytes -= node.mapped().length;
  no_room_for = UINT64_MAX;
}

void SegmentRecord::release(uint64_t offset, uint64_t bytes) {
  unfix(offset);
  free.free(offset, footprint(bytes));
  used -= footprint(bytes);
}

void SegmentRecord::list(Entry& entry, Replica& copy) {
  const uint64_t length = footprint(entry.second.bytes);
  copies[copy.offset] = &entry;
  if (!entry.second.is_pinned) {
    copy.use = evictable.insert(evictable.end(), &entry);
    return;
  }
  fix(copy.offset, {length, entry.second.bytes <= kMaxMovedPin});
  unpinned.claim(copy.offset, length);
  pinned_bytes += length;
}

void SegmentRecord::unlist(const Object& object, const Replica& copy) {
  copies.erase(copy.offset);
  to_replicate.remove(object, copy);
  if (!object.is_pinned) {
    evictable.erase(copy.use);
    return;
  }
  unfix(copy.offset);
  unpinned.free(copy.offset, footprint(object.bytes));
  pinned_bytes -= footprint(object.bytes);
}

void SegmentRecord::relocate(Entry& entry, Replica& copy, uint64_t offset) {
  const Object& object = entry.second;
  const auto successor = object.is_pinned ? evictable.end() : std::next(copy.use);
  free.claim(offset, footprint(object.bytes));
  free.free(copy.offset, footprint(object.bytes));
  unlist(object, copy);
  copy.offset = offset;
  list(entry, copy);
  if (!object.is_pinned) evictable.splice(successor, evictable, copy.use);
}

Entry* SegmentRecord::last_in(RangeAllocator::Range range) const {
  const auto after = copies.lower_bound(range.end());
  if (after == copies.begin()) return nullptr;
  const auto [offset, entry] = *std::prev(after);
  return offset + footprint(entry->second.bytes) > range.start ? entry : nullptr;
}

}  // namespace xfer::impl::store
