#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "simulator/scheduler.h"

namespace xfer::test {

/// Runs real communicators over a transport that is as weak as its contract allows: see Mirror and
/// PipeEnd. A run depends only on the Dice.
class SimulatedJob {
 public:
  struct Layout {
    std::vector<int> first_ranks;  ///< As for a Topology.
    impl::Settings settings;
    uint64_t count_from = 0;
    Duration latency;
  };

  using Program = std::function<void(impl::Communicator&, Scheduler::Actor&)>;

  /// Each rank runs `program`, and then destroys its communicator.
  SimulatedJob(Dice& dice, Layout layout, const Program& program);
  SimulatedJob(const SimulatedJob&) = delete;
  SimulatedJob& operator=(const SimulatedJob&) = delete;
  ~SimulatedJob();

  Scheduler& scheduler() { return scheduler_; }

  // Fault injection. Each returns whether the rank was still running.
  bool kill(int rank);
  /// The other ranks report it silent if `duration` exceeds the heartbeat timeout.
  bool stop(int rank, Duration duration);
  bool abort(int rank);

  /// Failures of the data connections between two ranks, while their heartbeats still arrive.
  enum class Damage : uint8_t { kReset, kResetAtOneEnd, kBlackHole, kOneWayCut };
  void damage_data(int a, int b, Damage damage);
  /// Breaks the control link between two ranks on different hosts for good.
  void reset_control(int a, int b);
  /// Makes all ranks send heartbeats and check for stalled streams until they are gone.
  void start_heartbeats();

  /// Runs all ranks to completion. Killed ranks then resume alone, to free their resources.
  void run();

 private:
  class FakeTransport;
  struct Process;
  struct Link;
  struct Lane;

  int size() const { return static_cast<int>(layout_.first_ranks.size()); }
  bool is_mapped(int a, int b) const { return layout_.first_ranks[a] == layout_.first_ranks[b]; }
  Link& link(int from, int to);
  void carry(int rank);
  void post(int from, int to, std::function<void(impl::Transport::Listener&)> news);
  void deliver_one(int from, int to);
  void depart(int rank, bool was_killed);
  void disconnect(int from, int to);
  void beat(int rank);
  /// Gives a lane its next generation, as a Wireup would.
  void reconnect(int a, int b, size_t kind);
  /// Waits until the data that a closing rank has written has arrived.
  void linger(int rank);

  Dice& dice_;
  Layout layout_;
  std::vector<std::unique_ptr<Process>> processes_;
  std::vector<std::unique_ptr<Link>> links_;
  bool has_heartbeats_ = false;
  Scheduler scheduler_;
};

}  // namespace xfer::test
