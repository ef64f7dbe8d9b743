#pragma once

#include <optional>
#include <vector>

#include "collectives/engine/channel_set.h"
#include "collectives/engine/mismatch_check.h"
#include "collectives/engine/plan_cache.h"
#include "collectives/experts/row_mover.h"
#include "membership/signature.h"
#include "transport/worker/progress.h"

namespace xfer::impl {

/// The state machine that executes a collective's Plan, one call at a time. It never waits for a
/// peer, and uses no clock or thread.
///
/// A call proceeds in pipeline steps. In pipeline step t, each Step of the schedule handles its
/// chunk t - stage_offset, and a round's receives run one pipeline step behind its sends. So a rank
/// sends a chunk while its peers work on the previous one, and both ends of a channel handle its
/// messages in the same order. A pipeline step depends only on the peers' earlier pipeline steps,
/// so the ranks cannot deadlock.
class Engine {
 public:
  /// `staging` is the ring for small calls.
  Engine(const Topology& ranks, const Settings& settings, const StagingLayout& layout,
         ChannelSet& channels, BufferView staging);

  /// Precedes start() for a routed call. It reads a route's ids. If it throws
  /// XFER_INVALID_ARGUMENT, nothing has been sent.
  void check_routed(const Call& call);
  /// `call` must stay valid until advance() says that it is done, or throws.
  void start(const Call& call, const MessageHeader& signature);
  Progress advance() { return is_straight_ ? advance_straight() : advance_pipeline(); }

  AlgorithmChoice choice() const { return plan_ != nullptr ? plan_->choice : AlgorithmChoice(); }
  std::span<const Step> steps() const { return plan_->schedule.steps(); }

  /// The peers for which a stalled call waits.
  std::vector<int> awaited();

  /// Throws if the previous rank has made a different call. Ranks that chose different algorithms
  /// may be waiting on channels that never show the mismatch, but some pair of adjacent ranks must
  /// differ.
  void look_for_mismatch();

  /// After a mismatch: the earlier of the two calls' numbers.
  std::optional<uint64_t> disputed_call() const { return disputed_call_; }

 private:
  Progress advance_pipeline();

  // The straight path for a small call. See straight_path.cc.
  enum class Outcome : uint8_t { kDone, kNotYet, kUnusual };
  Progress advance_straight();
  /// Consumes the oldest announcement, if it has arrived from a mapped peer and is as expected.
  bool take_announcement(Channel& channel);
  Outcome send_straight(const Step& step);
  Outcome copy_straight(const Step& step);
  Outcome reduce_straight(const Step& step);
  Outcome receive_straight(int peer, const ChunkLocation& expected, const std::byte*& payload);

  // The steps of the routed calls. See routed_steps.cc.
  void read_ids(const Call& call);
  void start_routed(const Call& call);
  bool run_routed(const Step& step, uint64_t chunk);
  bool send_routes(const Step& step, uint64_t chunk);
  bool receive_routes(const Step& step);
  void use_routes(uint64_t chunk);
  bool send_rows(const Step& step, const BufferView& spare);
  bool pick_tokens(const Step& step, uint64_t chunk);
  bool sum_rows(const Step& step, uint64_t chunk);
  Routing& routing() const { return *call_->routed->routing; }

  [[noreturn]] void fail_mismatch(const MessageHeader& mine, int peer, const MessageHeader& theirs);
  MessageHeader header_of(uint64_t count) const;
  /// Records this call in mismatch_check_. Returns false while that is full.
  bool expect_announcement();
  /// Checks the announcements that have arrived. Returns whether none is still outstanding.
  bool check_announcements(uint64_t most = UINT64_MAX);
  bool run(const Step& step, uint64_t chunk);
  bool announce(const Step& step);
  bool send(const Step& step, uint64_t chunk);
  bool reduce(const Step& step, uint64_t chunk);
  bool copy(const Step& step, uint64_t chunk);
  void encode(const Step& step, uint64_t chunk);
  void local_copy(const Step& step, uint64_t chunk);
  bool are_zero_copies_released();

  /// The peer's next message, or null if none has arrived. It has yet to be fetched.
  const Message* peek(const Step& step, int peer);
  /// Like peek(), for a message that can be read. Throws unless its sizes are `expected`.
  const Message* receive(const Step& step, int peer, const Parts& expected);
  // For the current step.
  ChunkLocation source_of(const Step& step, uint64_t chunk) const;
  ChunkLocation destination_of(const Step& step, uint64_t chunk) const;
  Parts parts_of(const ChunkLocation& location) const;
  bool lacks_tensor_scale(const ChunkLocation& location) const;
  /// Like parts_of(), but scales that lack their tensor scale are joined to it in the scratch. They
  /// last until the next call.
  Parts operand_at(const ChunkLocation& location);
  std::optional<xfer_dtype> range_of_results() const;
  Stores stores_for(const Step& step) const;

  const Topology& ranks_;
  const Settings& settings_;
  const StagingLayout& layout_;
  ChannelSet& channels_;
  StagingRing staging_;
  int previous_rank_;
  std::vector<int> local_peers_;
  MismatchCheck mismatch_check_;

  PlanCache plans_;
  Plan routed_plan_;
  RowMover row_mover_;
  std::vector<int64_t> ids_;

  const Plan* plan_ = nullptr;
  const Call* call_ = nullptr;
  MessageHeader header_{};
  BufferView scratch_;
  bool announcement_due_ = false;  ///< This call is not yet recorded in mismatch_check_.
  bool is_straight_ = false;
  bool is_relaying_ = false;  ///< The current step has its message, and no room to pass it on.
  uint64_t pipeline_step_ = 0;
  size_t step_ = 0;
  std::vector<Parts> operands_;  ///< The current reduction's operands so far.
  std::vector<Source> sources_;
  std::vector<uint64_t> last_zero_copy_;  ///< By peer: the last zero-copy message, or 0.
  std::vector<int> zero_copy_readers_;
  std::optional<uint64_t> disputed_call_;
};

}  // namespace xfer::impl
