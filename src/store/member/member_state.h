#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "store/protocol.h"
#include "store/store.pb.h"

namespace xfer::impl::store {

/// A member's state machine. It joins, sends heartbeats, applies commands, keeps the records of its
/// replicas, and abandons a silent connection. It has no clock and no socket.
class MemberStateMachine {
 public:
  /// The I/O and callbacks that the state machine needs.
  class Environment {
   public:
    virtual ~Environment() = default;

    virtual void send(const proto::ToDirectory& message) = 0;
    /// Drops the connection, or the attempt to connect, and connects again.
    virtual void redial(const std::string& why) = 0;

    virtual void on_hello_reply(const proto::ToMember::HelloReply& hello_reply) = 0;
    /// The join is complete. The member may send queries until the connection ends.
    virtual void on_join_reply() = 0;
    virtual void on_response(proto::Response& response) = 0;
    virtual void on_segment(const proto::ToMember::Segment& segment) = 0;
    /// The directory wants a REPLICATE query.
    virtual void on_replicate() = 0;

    // On the member's own segment:
    virtual void clear_version_tag(uint64_t offset) = 0;
    /// Copies a replica's data to the place that `record` gives, and writes its new version tag.
    virtual void copy_replica(uint64_t from, const proto::Record& record) = 0;
    /// Revokes the handle, and returns a new one.
    virtual std::string rekey() = 0;
    /// Whether no write through an earlier handle can still arrive.
    virtual bool is_fenced() = 0;
  };

  struct Setup {
    uint64_t id = 0;
    uint64_t capacity = 0;
    bool is_colocated = false;
    Duration lease{};  ///< Used until a directory has sent its own.
  };

  MemberStateMachine(const Setup& setup, Environment& environment)
      : setup_(setup), environment_(environment) {}

  Duration lease() const { return setup_.lease; }
  const std::map<uint64_t, proto::Record>& records() const { return records_; }

  void connect();
  void receive(proto::ToMember& message, Time now);
  void disconnect(const std::string& why);
  /// Must be called once in each heartbeat_interval().
  void tick(Time now);
  void leave();

 private:
  void join(const proto::ToMember::HelloReply& hello_reply, Time now);
  void report_records(const proto::ToMember::Listing& listing);
  void apply(proto::ToMember::Commands& commands);
  bool is_within_segment(const proto::Record& record) const;
  void drop(uint64_t offset);
  void report_fence();

  Setup setup_;
  Environment& environment_;
  RunningClock clock_;
  bool is_connected_ = false;
  bool is_joined_ = false;
  Duration silent_since_{};
  std::optional<Time> last_seen_at_;  ///< Counts only messages while joined.
  uint64_t attempts_ = 0;
  uint64_t mark_ = 0;

  std::map<uint64_t, proto::Record> records_;  ///< By offset.
  uint64_t series_ = 0;
  uint64_t commands_applied_ = 0;
  std::optional<uint64_t> unfenced_round_;
};

}  // namespace xfer::impl::store
