#pragma once

#include <list>
#include <map>
#include <memory>

#include "store/directory/metadata_service.h"

namespace xfer::impl::store {

/// The directory's state machine. It decides who is a member, whose lease has expired, and what a
/// returning storage node must do. It has no clock and no socket.
class DirectoryStateMachine {
 public:
  struct Setup {
    Duration lease{};
    bool is_private = false;  ///< The directory is reachable from its own host only.
    uint64_t time_of_day = 0;
    DirectoryLimits limits;
  };

  DirectoryStateMachine(const Setup& setup, Journal::Storage& storage);

  MemberSession& connect(std::unique_ptr<MemberConnection> connection);
  /// May destroy any session, with its connection.
  void receive(MemberSession& session, proto::ToDirectory& message);
  /// Ends the session only. The member may be alive, and may reconnect.
  void disconnect(MemberSession& session);
  /// Must be called once in each heartbeat_interval().
  void tick(Time now);

  /// Does a bounded amount of work, and sends what is due. Call it after any of the calls above,
  /// and again soon if it returns true.
  bool step();

  proto::Stats stats() const { return service_.stats(members_.size()); }

 private:
  void join(MemberSession& session, const proto::ToDirectory::Join& join);
  /// Called when a member joins after being `away`. Storage nodes that fell silent at about the
  /// same time may be about to return too.
  void expect_others(Duration away);
  void on_storage_node_message(MemberSession& session, proto::ToDirectory& message);
  void take_records(MemberSession& session, const proto::ToDirectory::Records& records);
  void request_records(const StorageNodeRecord& storage_node) const;
  void retire_segment(const StorageNodeRecord& storage_node);
  void forget(uint64_t id);
  void limit_absent();

  /// The sequence number above which the node needs the journal's changes.
  uint64_t needed_by(const StorageNodeRecord& storage_node) const;
  void trim_journal();
  /// Lists the node in the journal, and lets it take puts, each as soon as that is safe.
  void activate(uint64_t id, const StorageNodeRecord& storage_node);
  MetadataService::WaitHints review_storage_nodes();
  /// Has every holder try again to make the replicas for which there was no room.
  void start_replication_passes();
  void send_commands(StorageNodeRecord& storage_node) const;
  void ask_to_replicate(const StorageNodeRecord& storage_node) const;

  Setup setup_;
  RunningClock clock_;
  Journal journal_;
  Catalog catalog_{journal_};
  MetadataService service_{catalog_, journal_, setup_.limits};
  std::list<MemberSession> sessions_;
  std::map<uint64_t, MemberSession*> members_;  ///< By member id, as are the next two.
  std::map<uint64_t, StorageNodeRecord> storage_nodes_;
  /// The marks of members that may have lost the response to a put with their connection.
  std::map<uint64_t, uint64_t> lost_marks_;
  size_t peak_storage_nodes_ = 0;
  size_t peak_copies_ = 0;
  Duration passes_started_at_{};
};

}  // namespace xfer::impl::store
