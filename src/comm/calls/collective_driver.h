#pragma once

#include "collectives/engine/engine.h"
#include "comm/calls/call_context.h"

namespace xfer::impl {

/// Takes one collective at a time through the Engine. It numbers the calls, watches for failures
/// and timeouts, and records the trace. Only the holder of the queue's turn may use it.
class CollectiveDriver {
 public:
  explicit CollectiveDriver(const CallContext& context);

  /// Runs `call` to its end on this thread.
  void run(const Call& call);
  /// Uses up a call number, and tells the peers why.
  void reject(const Error& reason) { context_.errors.reject(take_number(), reason); }

  // For a posted call, which must stay valid until it is done. Successive attempts may be on
  // different threads. If one of these throws, the call has ended. The communicator has then
  // failed, unless the call was rejected.
  void start(const Call& call);
  /// Returns the pause before the next attempt, or nothing if the call is done.
  std::optional<Pause> advance(Backoff::Sleeper sleeper);

  ChannelSet& channels() { return channels_; }

  // Any thread may call these.
  uint64_t next_number() const { return last_number_.load(std::memory_order_relaxed) + 1; }
  DoorbellRef doorbell() const { return channels_.doorbell(); }
  uint64_t bytes_sent_to(int peer) const { return channels_.bytes_sent_to(peer); }

 private:
  uint64_t take_number();
  /// Rejects the call, and throws, if it does not suit its routing.
  void check_routed(const Call& call);
  void begin(const Call& call);
  void require_readers() const;
  Progress attempt();
  void check_stall();
  std::optional<Error> rejection_of_route() const;
  Pause pause_after(Progress progress, Backoff::Sleeper sleeper);
  Error timeout_error();
  void succeed(bool is_posted);
  /// Throws the communicator's failure in place of the current exception.
  [[noreturn]] void fail_call(bool is_posted);

  CallContext context_;
  PublishedRankState& state_;
  ChannelSet channels_;
  Engine engine_;
  std::atomic<uint64_t> last_number_;

  // Of the current call.
  const Call* call_ = nullptr;
  Signature signature_{};
  Backoff backoff_;
  int polls_in_doubt_ = 0;
  int polls_after_failure_ = 0;
};

}  // namespace xfer::impl
