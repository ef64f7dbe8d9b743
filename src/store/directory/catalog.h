#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <unordered_map>

#include "store/directory/journal.h"
#include "store/directory/segment_record.h"

namespace xfer::impl::store {

/// The directory's index: which objects exist, where their replicas are, and which lack one. It
/// does no I/O, and queues what holders must do in their `commands`. No call takes longer for a
/// larger catalog: a call with much to do spends a `budget`, and the next call continues the work.
class Catalog {
 public:
  /// The objects for which prefetch_below() prefetches.
  static constexpr size_t kEvictionsAhead = 64;

  /// The replica from which another is being made.
  struct Source {
    SegmentRecord* holder = nullptr;
    uint64_t version = 0;
    uint64_t generation = 0;
  };

  explicit Catalog(Journal& journal) : journal_(journal) {}

  SegmentRecord& add_holder(uint64_t capacity) { return holders_.emplace_back(capacity); }
  std::list<SegmentRecord>& holders() { return holders_; }
  /// Takes effect at once, but reaches the counters only in sweep(). sweep() destroys a holder that
  /// is kGone, so such a holder must have no reservations.
  void set_state(SegmentRecord& holder, SegmentRecord::State state);
  void set_leaving(SegmentRecord& holder);
  void sweep(size_t budget);
  bool is_swept() const { return unswept_.empty(); }

  /// Prefetches what find() will touch, so that a batch waits for memory once and not for each key.
  void prefetch(std::span<const std::string* const> keys) const;
  /// Also finds an object that has no replica on a present holder.
  Object* find(const std::string& key);
  static bool is_readable(const Object* object);
  void use(Object& object);
  /// Adds the next keys to the response to a LIST, and the cursor at which to go on.
  void list(const proto::Query& query, proto::Response& response,
            const DirectoryLimits& limits) const;

  uint64_t next_generation() { return journal_.next(); }
  /// Makes a reserved object the key's value, replacing any other. `call` goes into the journal.
  void commit(const std::string& key, Object object, uint64_t call);

  void remove(const std::string& key);
  void set_pinned(const std::string& key, bool is_pinned);
  void evict(Entry& entry);
  /// Prefetches for the next evictions, if they are of the objects just below `end`.
  void prefetch_below(const SegmentRecord& holder, uint64_t end) const;
  /// Moves a replica to a free range of its own segment.
  void move(SegmentRecord& holder, Entry& entry, uint64_t offset);

  /// Returns the next object of which `source` should make another replica, or null. Spends one of
  /// `budget` for each that turns out to need none.
  static Entry* next_to_replicate(SegmentRecord& source, size_t& budget);
  /// Ends the making of a replica. `made` is null if that has failed. Returns whether it was added.
  /// If not, its range is still reserved.
  bool end_replication(const std::string& key, const Source& source, const Replica* made);

  /// Adopts a replica stored under an earlier directory, or commands its holder to drop it.
  void adopt(SegmentRecord& holder, const proto::Record& record);
  void command_drop(SegmentRecord& holder, uint64_t offset);

  /// Fills in the counters that the catalog keeps.
  void report(proto::Stats& stats) const;

 private:
  using Table = std::unordered_map<std::string, Object>;

  Table& table_of(const std::string& key) { return tables_[index_of(key)]; }
  size_t index_of(const std::string& key) const;
  Entry* find_entry(const std::string& key);
  void start_sweep(SegmentRecord& holder);
  void pin(Entry& entry, bool is_pinned, uint64_t pinned_at);
  /// Queues the object's record for each present holder that lacks the current one.
  void command_holds(Entry& entry);
  void recount(Object& object);
  /// Drops the object's surplus replicas, or queues it for another.
  void review_replicas(Entry& entry);
  /// Frees the replica's range, and commands its holder. The caller takes it out of `copies`.
  void drop(const Object& object, const Replica& copy);
  void sweep_copy(SegmentRecord& holder, Entry& entry);
  void erase(Entry& entry);

  Journal& journal_;
  /// Sharded, because a table that grows rehashes all its entries at once.
  std::array<Table, 256> tables_;
  std::list<SegmentRecord> holders_;
  std::list<SegmentRecord*> unswept_;
  uint64_t uses_ = 0;
  uint64_t objects_ = 0;  ///< Excludes those counted as lost.
  uint64_t evictions_ = 0;
  uint64_t losses_ = 0;
  uint64_t under_replicated_ = 0;
  uint64_t replications_ = 0;
};

}  // namespace xfer::impl::store
