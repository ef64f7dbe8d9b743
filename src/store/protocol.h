#pragma once

// The store's protocol: what members and the directory (the metadata server) agree on, and why it
// is correct. A storage node is a member that contributes a segment, and so can hold replicas.
//
// No stored replica is lost.
//   A storage node drops a replica only when the directory commands it, never because of a timeout
//   or a closed socket. While a node is silent, the directory hides the node's replicas and queues
//   commands for its return. The directory responds to a put only once each holder has the object's
//   record, from which a later directory learns of the object.
//
// No removed or replaced object comes back.
//   While one directory runs, the old value leaves the catalog at once, and gets are served from
//   the catalog alone. It remains to show that a later directory never adopts a stale replica.
//
//   The members cannot tell that directory which replicas are stale. To a node that receives
//   nothing, a dead directory looks the same as a live one that goes on removing objects behind a
//   firewall, and every member that saw those removals may have left by the time the node is back.
//   So the directory keeps a journal on its host, under three rules:
//
//   1. Each change (a put or a removal) takes the next number of one sequence, which continues
//      across restarts. The change is in the journal before any response or command that follows
//      from it is sent.
//   2. The journal forgets the changes up to a sequence number, its floor. It lists a storage node
//      only while the node has applied every drop command that follows from a forgotten change.
//   3. A directory adopts a replica only if the journal lists its holder and has no later change to
//      its key. It commands the holder to drop every other replica, and lists the holder once those
//      drops are applied.
//
//   Proof: take a replica whose key has changed since the replica was committed. If the change is
//   above the floor, rule 1 has put it in the journal, and rule 3 rejects the replica. Otherwise,
//   by rule 2, the holder has dropped the replica or is not listed, and rule 3 adopts nothing from
//   an unlisted holder. A journal that is missing, or could not be written, lists no node. No step
//   depends on a clock, or on which processes are alive.
//
//   The proof assumes that a journal's last writer is the directory that ran last. A directory that
//   moves to another host starts empty. If it then moves back, the old journal lacks the changes
//   made in between, which matters only for a node that reached no directory in all that time.
//
//   A put whose response is lost is retried, and the retry could bring back the put's value after
//   that value was seen and removed. So the journal also records which call made each change, and a
//   put that finds its own call there is not applied a second time.
//
//   A removal by prefix removes the keys that the catalog has, one by one. Any other replica is one
//   that its holder has not yet reported, or not yet dropped. For those, each step of the removal
//   records a change to all keys with the prefix that were put before the removal began.
//
// A new replica has the object's bytes.
//   A holder makes it as a put from its own replica, so it is fenced as any put is. The directory
//   accepts it only if the source has kept its generation, and so was neither dropped nor moved.
//
// The directory's memory is bounded, by DirectoryLimits.
//   Exceeding a limit loses the replicas of the storage node that has been absent longest. It never
//   brings a stale replica back.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/clock.h"
#include "core/sizes.h"
#include "quant/compression.h"

namespace xfer::impl::store {

inline constexpr uint32_t kMaxReplicas = 16;
inline constexpr size_t kMaxKeysInMessage = 1024;
inline constexpr size_t kMaxMessage = 4 * kMiB;

/// Replaces XFER_STORE_FULL if there will be room once the puts in progress have ended.
inline constexpr xfer_status kBusy{-1};
/// An earlier attempt at this put has stored the object.
inline constexpr xfer_status kStoredBefore{-2};
/// The journal has forgotten whether an earlier attempt at this put stored the object.
inline constexpr xfer_status kMayBeStored{-3};

/// A replica is a header of this size, which starts with the version tag, and then the data.
///
/// The holder clears the tag when it drops or moves the replica, and the range is reused only after
/// that. The tag comes from the replica's generation, a number that is new each time that data is
/// placed in a range. So a reader that still finds the tag after reading the data has read the
/// right data.
inline constexpr uint64_t kHeaderBytes = 64;

constexpr uint64_t footprint(uint64_t bytes) {
  return kHeaderBytes + round_up(bytes, kHeaderBytes);
}

/// The tag is never 0, and is unlikely to occur in users' data.
inline uint64_t version_tag_of(uint64_t generation) { return random_key(generation, 0) | 1; }

/// Bounds on the directory's work and memory.
struct DirectoryLimits {
  /// The keys, evictions or replicas that each kind of work handles before messages are read again.
  size_t step = 2048;
  /// Commands or records in one message.
  size_t batch = kMaxKeysInMessage;
  /// The bytes that a holder is given to copy at a time: to other holders, or within its segment.
  uint64_t copied_bytes = 32 * kMiB;
  /// The bytes of the keys in one response to a LIST.
  size_t listed_bytes = kMiB;
  /// The fewest and the most changes that the journal keeps.
  size_t least_changes = size_t{1} << 12;
  size_t most_changes = size_t{1} << 20;
  /// Bounds on the absent storage nodes that are remembered, and on their replicas. Each bound
  /// rises to the most that were ever present together.
  size_t absent_storage_nodes = 256;
  size_t absent_copies = size_t{1} << 20;
};

/// The time between a member's heartbeats, and between the directory's checks of the leases.
constexpr Duration heartbeat_interval(Duration lease) {
  return std::min<Duration>(lease, std::chrono::seconds(2)) / 8;
}

/// A member reconnects after this much silence, so one dead connection does not cost it its lease.
constexpr Duration redial_time(Duration lease) {
  return std::max<Duration>(lease / 2, std::chrono::milliseconds(250));
}

/// How long a storage node stays present after its connection closes, so that it can reconnect.
constexpr Duration reconnect_time(Duration lease) {
  return std::min<Duration>(lease, std::chrono::seconds(1));
}

/// How long a restarted directory delays queries while it waits for the nodes in its journal.
constexpr Duration handover_time(Duration lease) {
  return std::min<Duration>(lease, std::chrono::seconds(2));
}

/// A transfer fails once it has made no progress for this long.
constexpr Duration stall_time(Duration lease) { return lease * 2 / 5; }

/// The time for which a call is retried. The last attempt starts after a silent holder's lease has
/// expired, and ends within two leases.
class RetryBudget {
 public:
  RetryBudget(Duration lease, Time now) : lease_(lease), counted_at_(now) {}

  /// Charges a failed attempt. The charge is capped, so that time in which this process was
  /// stopped, or waited to rejoin, hardly counts.
  void spend(Time now, bool has_rejoined) {
    spent_ +=
        std::min(now - std::exchange(counted_at_, now), has_rejoined ? stall_time(lease_) : lease_);
  }
  /// Called when part of a batch has succeeded.
  void renew() { spent_ = std::min(spent_, stall_time(lease_)); }
  bool is_over() const { return spent_ >= lease_ * 3 / 2; }

 private:
  Duration lease_;
  Time counted_at_;
  Duration spent_{};
};

/// A clock that advances only while this process runs, so that a pause of this process is not
/// mistaken for a peer's silence.
class RunningClock {
 public:
  Duration now() const { return elapsed_; }

  /// Must be called once in each `interval`.
  void tick(Time time, Duration interval) {
    elapsed_ += std::min(time - std::exchange(ticked_at_, time).value_or(time), 2 * interval);
  }

 private:
  Duration elapsed_{};
  std::optional<Time> ticked_at_;
};

}  // namespace xfer::impl::store
