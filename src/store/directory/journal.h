#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "store/protocol.h"

namespace xfer::impl::store {

/// The directory's write-ahead log: the recent changes to keys, and the list of storage nodes whose
/// replicas can be checked against them. It is all that a directory leaves to the next one.
/// protocol.h says how it is used.
class Journal {
 public:
  /// A change to the key whose hash is `name`. `call` identifies the put, and is 0 for a removal.
  /// For a removal by prefix, `name` has the prefix's hash and length, and `call` has a flag and
  /// the sequence number at which the removal began.
  ///
  /// Storage holds two more kinds. The first entry has the format, the floor and the latest number.
  /// An entry with `sequence` 0 says in `call` whether the storage node `name` is listed.
  struct Entry {
    uint64_t name = 0;
    uint64_t sequence = 0;
    uint64_t call = 0;
  };

  /// Storage that outlives the directory's process. After a failed write it holds nothing, until a
  /// replace() succeeds.
  class Storage {
   public:
    virtual ~Storage() = default;
    virtual std::vector<Entry> load() = 0;
    virtual void append(std::span<const Entry> entries) = 0;
    /// Collects the first entries of the next replace(), so that a long rewrite can go in steps.
    virtual void extend_draft(std::span<const Entry> entries) = 0;
    virtual void discard_draft() = 0;
    /// Replaces all entries atomically, with those of the draft and then these.
    virtual void replace(std::span<const Entry> entries) = 0;
  };

  /// What has become of an earlier attempt at a put.
  enum class Outcome : uint8_t { kNotCommitted, kLatest, kSuperseded, kForgotten };

  struct Attempt {
    std::string_view key;
    uint64_t call = 0;  ///< 0 if there was none.
  };

  /// Sequence numbers start above `time_of_day`, and above all that earlier directories used.
  Journal(Storage& storage, uint64_t time_of_day, const DirectoryLimits& limits);

  uint64_t latest() const { return latest_; }
  uint64_t next() { return ++latest_; }
  /// The journal has every change above this number.
  uint64_t floor() const { return floor_; }

  /// Returns the change's sequence number.
  uint64_t record(std::string_view key, uint64_t call);
  /// Records the removal of the keys with `prefix` that were put before `started_at`.
  void record_prefix_removal(std::string_view prefix, uint64_t started_at);
  std::vector<Outcome> outcomes_of(std::span<const Attempt> attempts) const;

  /// Valid only until stop_indexing().
  bool has_changed(std::string_view key, uint64_t since) const;
  /// Call it once no listed storage node has replicas left to check.
  void stop_indexing();

  /// The listed storage nodes by id, each with whether it outlives this process.
  const std::map<uint64_t, bool>& storage_nodes() const { return storage_nodes_; }
  void list(uint64_t storage_node, bool outlives_process);
  void unlist(uint64_t storage_node);

  bool needs_trimming() const { return changes_.size() >= trim_at_; }
  /// The floor that keeps the changes above `wanted`, as far as the limits allow.
  uint64_t floor_for(uint64_t wanted) const;
  /// The caller must first unlist the storage nodes that need changes below `floor`.
  void trim(uint64_t floor);

  /// Stores all that has happened since the last call, and takes one step of a rewrite.
  void sync();

 private:
  void load(std::span<const Entry> entries);
  uint64_t append(uint64_t name, uint64_t call);
  void index(const Entry& change);
  /// Copies up to `count` more changes to the draft. Returns whether it has replaced the storage.
  bool rewrite(size_t count);

  Storage& storage_;
  DirectoryLimits limits_;
  uint64_t latest_;
  uint64_t floor_;
  std::deque<Entry> changes_;
  size_t trim_at_ = 0;
  std::map<uint64_t, bool> storage_nodes_;
  size_t lasting_storage_nodes_ = 0;
  bool is_indexing_ = false;
  std::unordered_map<uint64_t, uint64_t> last_changes_;  ///< By name.
  std::set<size_t> prefix_lengths_;                      ///< Of the prefixes in `last_changes_`.

  std::vector<Entry> unsynced_;
  size_t unlistings_ = 0;     ///< Since the storage was last rewritten.
  bool must_rewrite_ = true;  ///< At once, because the storage is empty or should be.
  /// While the storage is being rewritten only to shorten it: the changes that the draft has.
  std::optional<size_t> drafted_;
};

}  // namespace xfer::impl::store
