#pragma once

// The store's real directory and members, in simulated processes on a simulated network.

#include <deque>
#include <functional>
#include <list>
#include <memory>

#include "simulator/scheduler.h"
#include "store/directory/directory_state.h"
#include "store/member/member_state.h"
#include "store/memory_journal.h"

namespace xfer::test {

namespace store = impl::store;

inline constexpr Duration kLease = std::chrono::seconds(1);

class StoreNetwork;

/// A simulated process. Its events are queued while it is paused, and dropped once it is dead.
struct Process {
  void run(std::function<void()> event);
  void resume(Dice& dice);

  bool is_dead = false;
  int pauses = 0;
  std::deque<std::function<void()>> backlog;
  std::function<void()> overdue_tick;
};

struct DirectoryProcess : Process {
  DirectoryProcess(const store::DirectoryStateMachine::Setup& setup, MemoryJournal& journal)
      : state(setup, journal) {}

  store::DirectoryStateMachine state;
  bool has_step_due = false;
};

struct Wire;

/// A member's process: the real MemberStateMachine, with a simulated segment and connection.
class Member final : public Process, public store::MemberStateMachine::Environment {
 public:
  /// Receives null if the connection ends first.
  using OnResponse = std::function<void(const store::proto::Response*)>;

  Member(StoreNetwork& network, uint64_t id, uint64_t capacity);

  /// Sends the query, as soon as the member has joined.
  void ask(const store::proto::Query& query, const OnResponse& on_response);
  /// Returns a segment's holder and handle. The holder is null if the number is no longer valid.
  std::pair<Member*, int> find_segment(uint64_t number) const;
  void dial();

  store::MemberStateMachine state;
  std::vector<uint64_t> lines;  ///< Its segment, with one number for each line.
  int handle = 0;
  int term = 0;
  int moves = 0;
  bool is_joined = false;
  std::shared_ptr<Wire> wire;

  // The number of active faults of each kind on its path to the directory.
  int refusals = 0;
  std::array<int, 2> cuts{};  ///< Toward the directory, and from it.
  Time impaired_until;        ///< When the faults of the member and its path end.

  void send(const store::proto::ToDirectory& message) override;
  void redial(const std::string& why) override;
  void on_hello_reply(const store::proto::ToMember::HelloReply& /*hello_reply*/) override {}
  void on_join_reply() override;
  void on_response(store::proto::Response& response) override;
  void on_segment(const store::proto::ToMember::Segment& segment) override;
  void clear_version_tag(uint64_t offset) override { lines.at(offset / store::kHeaderBytes) = 0; }
  void on_replicate() override;
  void copy_replica(uint64_t from, const store::proto::Record& record) override;
  std::string rekey() override;
  bool is_fenced() override;

 private:
  StoreNetwork& network_;
  uint64_t id_;
  int dials_ = 0;
  uint64_t questions_ = 0;
  std::vector<std::pair<store::proto::Query, OnResponse>> unasked_;
  std::map<uint64_t, OnResponse> asked_;
  std::map<uint64_t, std::string> segments_;
};

/// One TCP connection.
struct Wire {
  enum Way : uint8_t { kToDirectory, kToMember };

  Member* member = nullptr;
  DirectoryProcess* directory = nullptr;
  store::MemberSession* client = nullptr;  ///< While the directory has its end.
  bool is_black_hole = false;
  std::array<std::deque<std::function<void()>>, 2> under_way;
};

/// The simulated cluster: a directory, its members, their connections, and fault injection.
class StoreNetwork {
 public:
  StoreNetwork(uint64_t seed, const store::DirectoryLimits& limits);
  ~StoreNetwork();

  Time now() const { return scheduler.now(); }
  void after(Duration delay, std::function<void()> event);
  /// A uniformly random duration up to `longest`.
  Duration up_to(Duration longest);
  Member& add_member(uint64_t capacity);
  Member& anyone();

  void pause(Process& process, Duration duration);
  void kill(Member& member);
  void leave(Member& member);
  void restart_directory(Duration downtime, bool keeps_journal);
  /// Resets the member's connection. One end or both notice.
  void reset(Member& member);
  static void black_hole(Member& member);
  void refuse(Member& member, Duration duration);
  void cut(Member& member, Wire::Way way, Duration duration);

  /// Delivers in order, and not while that direction is cut.
  void carry(const std::shared_ptr<Wire>& wire, Wire::Way way, std::function<void()> arrival);
  /// The other end sees the close after all that was sent before it.
  void hang_up(const std::shared_ptr<Wire>& wire, Wire::Way way);
  void accept(const std::shared_ptr<Wire>& wire);
  void step(DirectoryProcess& process);

  Dice dice;
  Scheduler scheduler;
  Time end = Time::max();  ///< Nothing happens after this.
  MemoryJournal journal;
  std::function<void(Member&)> on_replicate;
  std::list<Member> members;
  DirectoryProcess* directory = nullptr;

 private:
  void start_directory();
  void tick(Process& process, const std::function<void()>& on_tick);
  void deliver(const std::shared_ptr<Wire>& wire, Wire::Way way, Duration backoff);
  void close_at(const std::shared_ptr<Wire>& wire, Wire::Way way);

  store::DirectoryLimits limits_;
  std::list<DirectoryProcess> directories_;
};

}  // namespace xfer::test
