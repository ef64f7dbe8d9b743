#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "memory/range_allocator.h"
#include "store/protocol.h"
#include "store/store.pb.h"

namespace xfer::impl::store {

struct SegmentRecord;
struct Object;
using Entry = std::pair<const std::string, Object>;

/// One stored copy of an object.
struct Replica {
  SegmentRecord* holder = nullptr;
  uint64_t offset = 0;
  uint64_t generation = 0;
  bool is_substitute = false;       ///< It was made after the put, in the place of a lost one.
  uint64_t pinned_at = 0;           ///< As in the last record queued for its holder.
  std::list<Entry*>::iterator use;  ///< Its position in `evictable`, unless it is pinned.
};

/// The catalog's metadata for one value of a key.
struct Object {
  Replica* copy_on(const SegmentRecord& holder);
  bool has_copy_on(const SegmentRecord& holder) const;

  uint64_t version = 0;
  uint64_t bytes = 0;
  uint64_t committed_at = 0;
  uint64_t pinned_at = 0;
  uint64_t used_at = 0;
  bool is_pinned = false;
  uint8_t replicas = 1;  ///< How many it should have.
  bool is_counted_lost = false;
  bool is_under_replicated = false;
  bool is_being_replicated = false;
  std::vector<Replica> copies;
};

/// The replicas in one segment whose objects may need another, the pinned ones first. It is gone
/// through in passes, so a replica for which there is no room holds up no other.
class ReplicationQueue {
 public:
  void add(const Object& object, const Replica& copy);
  void remove(const Object& object, const Replica& copy) { entries_.erase(key_of(object, copy)); }

  /// The offset of the next replica of this pass.
  std::optional<uint64_t> next() const;
  /// Leaves the next replica for a later pass.
  void skip() { position_ = *entries_.lower_bound(position_) + 1; }
  void start_pass() { position_ = 0; }

 private:
  static constexpr uint64_t kUnpinned = uint64_t{1} << 63;

  static uint64_t key_of(const Object& object, const Replica& copy) {
    return copy.offset | (object.is_pinned ? 0 : kUnpinned);
  }

  std::set<uint64_t> entries_;
  uint64_t position_ = 0;
};

/// The catalog's view of a storage node: what its segment holds, and the commands queued for it.
struct SegmentRecord {
  enum State : uint8_t {
    kPresent,
    kAbsent,  ///< Its replicas cannot be read until it returns.
    kGone,
  };

  struct Command {
    uint64_t given_at = 0;  ///< In the journal's sequence.
    uint64_t offset = 0;
    std::unique_ptr<proto::Record> hold;  ///< Null for a drop.

    /// With a record that has another offset, the replica is to be moved there.
    bool is_move() const { return hold && hold->offset() != offset; }
  };

  /// A range that is not evicted, because it is pinned or a put may write it.
  struct FixedRange {
    uint64_t length = 0;
    bool is_movable = false;
  };

  /// The largest pinned object that is moved to make room.
  static constexpr uint64_t kMaxMovedPin = 4 * kMiB;

  explicit SegmentRecord(uint64_t bytes)
      : capacity(round_down(bytes, kHeaderBytes)),
        free(capacity),
        unfixed(capacity),
        unpinned(capacity) {}

  uint64_t commands_given() const { return commands_applied + commands.size(); }
  /// Whether its replicas count toward the number that an object should have.
  bool is_staying() const { return state == kPresent && !is_leaving; }

  /// Protects a range from eviction, for a pin or a put, or ends the protection.
  void fix(uint64_t offset, FixedRange range);
  void unfix(uint64_t offset);
  /// Ends a reservation.
  void release(uint64_t offset, uint64_t bytes);

  /// Adds a replica to `copies` and the eviction state, or removes it. Its range is already
  /// allocated from `free`.
  void list(Entry& entry, Replica& copy);
  void unlist(const Object& object, const Replica& copy);
  /// Gives a replica the free range at `offset`. It keeps its place in the order of eviction.
  void relocate(Entry& entry, Replica& copy, uint64_t offset);

  /// The object with the highest offset among those that overlap `range`, or null.
  Entry* last_in(RangeAllocator::Range range) const;

  uint64_t capacity;
  State state = kPresent;
  bool is_connected = true;  ///< If not, it stays present only for as long as it may reconnect.
  bool takes_puts = false;
  bool is_leaving = false;

  std::deque<Command> commands;  ///< Kept until they are applied.
  uint64_t commands_sent = 0;
  uint64_t commands_applied = 0;
  uint64_t last_drop = 0;  ///< commands_given() just after the latest drop or move.
  uint64_t last_move = 0;
  uint64_t moving_bytes = 0;  ///< Of the moves that are sent and not yet applied.

  RangeAllocator free;
  /// `unfixed` is what would be free if every evictable object were evicted. `unpinned` is what
  /// would be free if the puts in progress had ended too.
  RangeAllocator unfixed;
  RangeAllocator unpinned;
  uint64_t used = 0;
  uint64_t pinned_bytes = 0;
  uint64_t fixed_bytes = 0;
  /// Moving pinned objects has failed to make room of this length, since a range was last unfixed.
  uint64_t no_room_for = UINT64_MAX;
  std::map<uint64_t, Entry*> copies;     ///< By offset.
  std::map<uint64_t, FixedRange> fixed;  ///< By offset.
  std::list<Entry*> evictable;           ///< The least recently used first.

  ReplicationQueue to_replicate;
  /// Where its last new replica failed to go. The holder may no longer exist.
  const SegmentRecord* failed_destination = nullptr;

  /// The offset reached by the sweep over `copies` that follows a change of `state`.
  std::optional<uint64_t> swept_to;
  /// Objects that were lost with this holder, and then removed or replaced.
  uint64_t erased_losses = 0;
};

}  // namespace xfer::impl::store
