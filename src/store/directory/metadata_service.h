#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "store/directory/placement.h"

namespace xfer::impl::store {

/// The directory's end of a member's connection. Destroying it disconnects.
class MemberConnection {
 public:
  virtual ~MemberConnection() = default;
  virtual void send(const proto::ToMember& message) = 0;
};

struct StorageNodeRecord;

/// The directory's state for one connection of a member. Times are on its RunningClock.
struct MemberSession {
  struct Put {
    std::string key;
    Object object;
    bool replaces = false;
    uint64_t earlier_call = 0;
    bool has_lost_holder = false;
    std::optional<Catalog::Source> source;  ///< Set if it is a new replica of a stored object.
  };

  std::unique_ptr<MemberConnection> connection;
  Duration last_seen_at{};
  bool has_joined = false;
  proto::ToDirectory::Join join;
  StorageNodeRecord* storage_node = nullptr;
  bool is_join_complete = false;

  std::map<uint64_t, Put> puts;  ///< By version.
  std::set<uint64_t> known_segments;
  bool has_put = false;
  bool is_asked_to_replicate = false;
  /// The member has received the responses to all its puts with a lower version.
  uint64_t mark = 0;
};

/// The directory's state for a member that contributes a segment. It outlasts connections.
struct StorageNodeRecord {
  /// A range that an abandoned put may still write, until the holder has fenced rekey `round`.
  struct QuarantinedRange {
    uint64_t offset = 0;
    uint64_t bytes = 0;
    uint64_t round = 0;
  };

  SegmentRecord* holder = nullptr;  ///< Null while the node is known from the journal alone.
  MemberSession* session = nullptr;
  Duration last_seen_at{};
  Duration lapses_at{};
  /// Until this time the node is likely to return, and queries may wait for it.
  Duration expected_until{};

  uint64_t series = 0;  ///< Identifies its series of commands.
  /// The offset from which the node has yet to report its records. Empty once all are reported.
  std::optional<uint64_t> unreported = 0;
  uint64_t commands_on_records = 0;  ///< commands_given() after the last batch of records.

  std::string handle;
  uint64_t segment = 0;  ///< The number by which responses name `handle`.
  uint64_t rounds_requested = 0;
  uint64_t rounds_fenced = 0;
  bool needs_rekey = false;
  bool awaits_handle = false;  ///< Its records are requested once the new handle arrives.
  std::vector<QuarantinedRange> quarantined;
};

/// The directory's query processor. It serves queries from the catalog, and delays each response
/// until the holders have applied the commands that it depends on. It has no clock and no socket.
class MetadataService {
 public:
  /// What queries should wait for at present.
  struct WaitHints {
    Duration now{};
    bool is_rebuilding = false;    ///< A node is reporting records that the catalog lacks.
    bool expects_records = false;  ///< A node is likely to report records soon.
    bool expects_room = false;     ///< A node is likely to take puts soon.
    uint64_t members = 0;
  };

  MetadataService(Catalog& catalog, Journal& journal, const DirectoryLimits& limits)
      : catalog_(catalog), journal_(journal), limits_(limits) {}

  void add_storage_node(StorageNodeRecord& storage_node) {
    storage_nodes_[storage_node.holder] = &storage_node;
  }
  /// Stops all waiting for a node that is disconnected, absent or, if `is_gone`, about to be
  /// destroyed.
  void lose_storage_node(StorageNodeRecord& storage_node, bool is_gone,
                         std::list<MemberSession>& sessions);
  void remove_session(MemberSession& session);

  /// Queues a query. It waits for expected storage nodes until `wait_until` at the latest.
  void enqueue(MemberSession& session, proto::Query query, Duration wait_until);
  /// Does a bounded amount of work, and returns whether more could be done at once.
  bool process_queries(const WaitHints& hints);
  /// Call it only after the journal has been stored and the commands sent.
  void send_responses();

  proto::Stats stats(uint64_t members) const;

  /// A version below which all the session's puts have had their responses sent.
  uint64_t mark_of(const MemberSession& session) const;

 private:
  struct PendingQuery {
    MemberSession* session = nullptr;
    proto::Query query;
    Duration wait_until{};
    uint64_t first_version = UINT64_MAX;     ///< The lowest among the puts that it commits.
    std::vector<Journal::Outcome> outcomes;  ///< Of the earlier attempts at a RESERVE's puts.
    uint64_t replicated_bytes = 0;
    proto::ToMember message;
    bool is_answered = false;
    /// For each holder, how many commands it must have applied before the response is sent.
    std::map<const SegmentRecord*, uint64_t> awaited;
  };

  /// These return whether they are done. If not, a later call resumes at the same key.
  bool work_on(PendingQuery& pending, const WaitHints& hints);
  bool handle_key(PendingQuery& pending, int at, const WaitHints& hints);
  bool reserve(PendingQuery& pending, int at, Object* present, const WaitHints& hints);
  bool reserve_replicas(PendingQuery& pending);

  /// Adds a reservation to the response and to the session.
  void start_put(PendingQuery& pending, MemberSession::Put put);
  void list(PendingQuery& pending);
  void look_up(PendingQuery& pending, Object* object);
  void commit(PendingQuery& pending);
  xfer_status commit_one(PendingQuery& pending, MemberSession::Put& put, Journal::Outcome earlier);
  xfer_status commit_replica(const MemberSession::Put& put, const Catalog::Source& source);
  /// The result of a put that an earlier attempt has decided. Empty if the put is to be made, in
  /// the place of that attempt's value if there is one.
  static std::optional<xfer_status> settle(PendingQuery& pending, Journal::Outcome earlier,
                                           const Object* present);
  bool expects_holder_of(const Object& object, Duration now) const;
  /// Delays the response until the object's present holders have applied their commands so far.
  static void await_holders(PendingQuery& pending, const Object* object);
  /// Delays it until those that are connected have dropped the object, which is about to be erased.
  static void await_drops(PendingQuery& pending, const Object* object);
  static void await_commands(PendingQuery& pending, const SegmentRecord& holder, uint64_t count);
  /// Turns the query's successes into failures, so that the member retries them.
  void withdraw_results(PendingQuery& pending);
  static void add_result(PendingQuery& pending, xfer_status status, const Object* object = nullptr);
  /// Adds the locations of the object's replicas to the last result.
  void add_locations(PendingQuery& pending, const Object& object);
  void abandon(const MemberSession::Put& put, bool may_be_written);

  Catalog& catalog_;
  Placer placer_{catalog_};
  Journal& journal_;
  DirectoryLimits limits_;
  std::map<const SegmentRecord*, StorageNodeRecord*> storage_nodes_;
  std::list<PendingQuery> pending_queries_;
  const PendingQuery* evicting_ = nullptr;  ///< The query that is making room.
  size_t evictions_left_ = 0;               ///< In this step.
  proto::Stats counts_;
};

}  // namespace xfer::impl::store
